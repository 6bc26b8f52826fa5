"""With no `loss_unit`, each of transformers' models gets the gradient of its step as one batch.

`pytest -m slow -rs` on this file lists the classes that do not build at a tiny size, and those
that have no rule.
"""

import copy
import gc

import heads
import peft
import pytest
import torch
import transformers
import zoo

from evenbatch import PlanError
from evenbatch.integrations.transformers import EvenBatchTrainer

pytestmark = pytest.mark.frameworks
TOLERANCE = 1e-3
# One of each kind of rule. These must build, and the quick tests run them.
USUAL = [
    "LlamaForCausalLM",
    "GPT2LMHeadModel",
    "BartForCausalLM",
    "T5ForConditionalGeneration",
    "BertForMaskedLM",
    "BertForPreTraining",
    "ElectraForPreTraining",
    "BertForSequenceClassification",
    "BertForTokenClassification",
    "BertForQuestionAnswering",
    "BertForMultipleChoice",
    "Wav2Vec2ForCTC",
    "WhisperForConditionalGeneration",
    "LlavaForConditionalGeneration",
    "ViTForImageClassification",
]
# Five samples make one step of three batches.
BATCHING = {"sizes": [1] * zoo.ROWS, "global_batch_size": zoo.ROWS, "max_total": 2}


@pytest.fixture(autouse=True)
def _quick_collections(monkeypatch):
    """Each run collects garbage, which takes longer than its step once all models are imported."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)


class Gradient(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        self.found = gradient_of(model)


def gradient_of(model):
    trained = [each for each in model.parameters() if each.requires_grad]
    found = heads.flat(
        torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trained
    )
    model.zero_grad()
    return found


def rows_of(batch, rows):
    return {
        name: part[rows].clone() if torch.is_tensor(part) else part for name, part in batch.items()
    }


def trainer_for(model, batch, folder, **options):
    model.train = lambda mode=True: torch.nn.Module.train(model, False)  # no dropout, anywhere
    return EvenBatchTrainer(
        model,
        heads.arguments(folder, learning_rate=0.0, label_names=[*batch.keys() & {"labels"}]),
        lambda rows: rows_of(batch, rows),
        [*range(zoo.ROWS)],
        **{"batching": BATCHING, "spot_check": False} | options,
    )


def error_of(model, batch, folder, hands_count, **options):
    """Of a step in three batches, against the stock Trainer's loss on all of it."""
    trainer = trainer_for(model, batch, folder, callbacks=[gradient := Gradient()], **options)
    trainer.model_accepts_loss_kwargs &= hands_count
    whole = rows_of(batch, [*range(zoo.ROWS)])
    _, count = transformers.Trainer.get_batch_samples(trainer, iter([whole]), 1, "cpu")
    expected = []
    for _ in range(2):
        trainer.compute_loss(model, copy.deepcopy(whole), num_items_in_batch=count).backward()
        expected.append(gradient_of(model))
    if not (expected[0].norm() > 0 and torch.allclose(*expected)):
        pytest.skip("not built: its gradient is zero, not finite or random")
    trainer.train()
    return float((gradient.found - expected[0]).norm() / expected[0].norm())


def with_lora(model):
    """Return it with an adapter on each linear layer that PEFT accepts, or None."""
    layers = [
        name
        for name, part in model.named_modules()
        if type(part) in (torch.nn.Linear, transformers.Conv1D)
        and not name.endswith(("out_proj", "dt_proj", "lm_head", "router", "gate"))
    ]
    try:
        config = peft.LoraConfig(r=2, target_modules=layers[-6:], init_lora_weights="gaussian")
        return peft.get_peft_model(model, config)
    except ValueError:
        return None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in USUAL else [pytest.mark.slow]) for n in zoo.names()],
)
def test_the_rule_gives_the_gradient_of_one_batch(name, tmp_path):
    try:
        kind = getattr(transformers, name)
        if not zoo.takes_targets(kind):
            pytest.skip("it computes no loss")
        model, batch = zoo.built(kind)
    except (zoo.Unbuilt, ImportError, AttributeError) as reason:
        assert name not in USUAL, reason
        pytest.skip(f"not built: {name}: {reason}")
    try:
        # Without the Trainer's count, every model shows what its own mean is over.
        assert error_of(model, batch, tmp_path, hands_count=False) < TOLERANCE
    except PlanError as refusal:
        assert name not in USUAL and "loss_unit" in str(refusal)
        pytest.skip(f"refused: {name}: {refusal!s:.60}")
    adapted = with_lora(model)
    assert adapted or name not in USUAL
    if adapted and adapted(**copy.deepcopy(batch))["loss"].requires_grad:
        assert error_of(adapted, batch, tmp_path, hands_count=True) < TOLERANCE

"""`EvenBatchTrainer` gives one process's gradient for every kind of head, and checks its input."""

import os
from unittest import mock

import heads
import pytest
import torch
import transformers as hf

from evenbatch import PlanError
from evenbatch.integrations.transformers import EvenBatchTrainer

pytestmark = pytest.mark.frameworks
TOLERANCE = 1e-5


@pytest.fixture(autouse=True)
def _environment_kept():
    """An older transformers notes bf16=True there, for every later run and its processes."""
    with mock.patch.dict(os.environ):
        yield


class Uncounted(EvenBatchTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


def test_a_subclass_with_its_own_loss_is_weighted_too():
    for head in ("causal", "bert classes"):
        assert heads.gradient_error(head, "accumulation", trainer_class=Uncounted) < TOLERANCE


def test_a_loss_that_is_no_mean_needs_its_unit():
    class Steep(EvenBatchTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).logits.max()

    with pytest.raises(PlanError, match="loss_unit"):
        heads.gradient_error("bert classes", "accumulation", trainer_class=Steep)
    assert (
        heads.gradient_error(
            "bert classes", "accumulation", trainer_class=Steep, loss_unit="samples"
        )
        > 0
    )
    assert heads.gradient_error("t5", "accumulation", loss_unit="samples") > 100 * TOLERANCE
    with pytest.raises(PlanError, match="loss_unit must be one of"):
        heads.gradient_error("t5", "accumulation", loss_unit="tokens")


def train(tmp_path, samples, batching, collate=heads.collate, **arguments):
    given = heads.arguments(tmp_path, max_steps=3, learning_rate=0.01, **arguments)
    trainer = EvenBatchTrainer(heads.llama(), given, collate, samples, batching=batching)
    trainer.train()
    return trainer


LENGTHS = [3 + 7 * n % 40 for n in range(60)]
SAMPLES = [heads.tokens(n) for n in LENGTHS]


def test_sizes_are_held_against_the_training_set(tmp_path):
    options = {"max_total": 200, "padded": True}
    with pytest.raises(PlanError, match="61 sizes for the dataset's 60"):
        train(tmp_path, SAMPLES, {"sizes": [*LENGTHS, 5], **options})
    with pytest.raises(PlanError, match="do not belong to this dataset"):
        train(tmp_path, SAMPLES, {"sizes": sorted(LENGTHS), **options})
    with pytest.raises(PlanError, match=r"(?s)sample\['input_ids'\].*batching="):
        train(tmp_path, SAMPLES, options)
    assert train(tmp_path, SAMPLES, {"column": "input_ids", **options}).state.global_step == 3


def padded_to_64(samples):
    batch = heads.collate(samples)
    return {
        name: torch.nn.functional.pad(
            part, (0, -part.shape[1] % 64), value=-100 * (name == "labels")
        )
        for name, part in batch.items()
    }


@pytest.mark.parametrize(
    ("collate", "options", "advice", "followed"),
    [
        (heads.collate, {}, "padded=True", {"padded": True}),
        (padded_to_64, {"padded": True}, "pad_to_multiple_of=64", {"pad_to_multiple_of": 64}),
        (
            lambda some: heads.collate(2 * some),
            {"padded": True},
            "makes 2 rows",
            {"sizes": [2 * n for n in LENGTHS]},
        ),
    ],
)
def test_a_collator_that_pads_more_than_planned(
    collate, options, advice, followed, tmp_path, recwarn
):
    batching = {"sizes": LENGTHS, "max_total": 200, **options}
    with pytest.warns(UserWarning, match=advice):
        train(tmp_path, SAMPLES, batching, collate)
    train(tmp_path, SAMPLES, batching | followed, collate)
    assert not [warning for warning in recwarn if "collated" in str(warning.message)]


def test_the_length_column_of_the_arguments_is_used(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = [
        {**{k: v.tolist() for k, v in s.items()}, "n": 2 * len(s["labels"]), "prompt": "a"}
        for s in SAMPLES
    ]
    dataset = datasets.Dataset.from_list(rows).with_format("torch")
    for arguments, factor in [({}, 1), ({"length_column_name": "n"}, 2)]:
        trainer = train(
            tmp_path,
            dataset,
            {"max_total": 200, "padded": True},
            remove_unused_columns=True,
            **arguments,
        )
        assert trainer.batch_sampler.plan.stats().samples == 60
        total = sum(len(b) * max(LENGTHS[i] for i in b) for b in trainer.batch_sampler)
        assert 0.5 < factor * total / (200 * len(trainer.batch_sampler)) <= 1


def test_a_training_step_that_passes_ours_by_is_warned_of(tmp_path):
    class Own(EvenBatchTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            (loss := model(**inputs).loss).backward()
            return loss.detach()

    arguments = heads.arguments(tmp_path, max_steps=2)
    batching = {"sizes": LENGTHS, "max_total": 200, "padded": True}
    with pytest.warns(UserWarning, match="weights are not applied"):
        Own(heads.llama(), arguments, heads.collate, SAMPLES, batching=batching).train()


def test_running_out_of_memory_ends_at_the_largest_sample(tmp_path, caplog):
    def collate(samples):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    batching = {"sizes": LENGTHS, "max_total": 60, "padded": True}
    with pytest.raises(PlanError, match="no smaller"):
        train(tmp_path, SAMPLES, batching, collate, auto_find_batch_size=True)
    assert [record.message.rpartition("=")[2] for record in caplog.records] == ["48", "42"]


def test_only_classes_that_the_loss_has_are_tried():
    """A model of multiple choice, or with a head of its own, keeps its checkpoint's num_labels."""

    class Stale(EvenBatchTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.model.config.num_labels = 1000
            labels = inputs.pop("labels")
            return torch.nn.functional.cross_entropy(model(**inputs).logits, labels)

    assert heads.gradient_error("bert classes", "accumulation", trainer_class=Stale) < TOLERANCE


def test_a_unit_that_fits_pairs_and_no_real_batch_is_refused(tmp_path):
    class Growing(EvenBatchTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss * max(len(inputs["labels"]) - 1, 1)

    batching = {"sizes": LENGTHS, "max_total": 400, "padded": True}
    trainer = Growing(
        heads.llama(), heads.arguments(tmp_path), heads.collate, SAMPLES, batching=batching
    )
    with pytest.raises(PlanError, match="loss_unit"):
        trainer.train()


def test_a_memory_limit_holds_for_predictions_before_any_training(tmp_path):
    batching = {"column": "input_ids", "memory_limit": "2MB", "padded": True}
    model, counts = heads.llama(), []
    trainer = EvenBatchTrainer(
        model, heads.arguments(tmp_path), heads.collate, SAMPLES, batching=batching
    )
    model.config.use_cache = False
    model.register_forward_hook(lambda _, __, output: counts.append(len(output.logits)))
    found = trainer.predict([{"input_ids": sample["input_ids"]} for sample in SAMPLES])
    assert len(found.predictions) == len(SAMPLES) > counts[-1]


@pytest.mark.parametrize("head", [name for name in heads.HEADS if "ctc" not in name])
def test_the_trial_of_the_loss_finds_the_same_in_bfloat16(head, tmp_path):
    make_model, make_sample, options = heads.HEADS[head]
    if "label_smoothing_factor" in options and "t5" in head:
        pytest.skip("it needs a collator of its own")

    def unit(dtype, bf16):
        torch.manual_seed(0)
        lengths = heads.LENGTHS["accumulation"]
        model, samples = make_model().to(dtype), [make_sample(n) for n in lengths]
        samples = [
            {k: v.to(dtype) if v.is_floating_point() else v for k, v in s.items()} for s in samples
        ]
        smoothing = {name: value for name, value in options.items() if name in heads.SMOOTH}
        trainer = EvenBatchTrainer(
            model,
            heads.arguments(tmp_path, bf16=bf16, **smoothing),
            heads.collate,
            samples,
            compute_loss_func=options.get("compute_loss_func"),
            batching={"sizes": lengths, "max_total": 40, "padded": True},
        )
        trainer.train()
        return trainer._unit.name

    assert unit(torch.float32, False) == unit(torch.float32, True) == unit(torch.bfloat16, False)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_unit_is_found_where_padding_changes_the_kernel_of_attention(
    is_causal, dtype, tmp_path, monkeypatch
):
    """transformers drops a mask that hides nothing, and a GPU then takes another kernel."""
    attention = torch.nn.functional.scaled_dot_product_attention

    def by_mask(*args, **kwargs):
        torch.backends.cuda.enable_flash_sdp(kwargs.get("attn_mask") is None)  # the CPU's too
        try:
            return attention(*args, **kwargs)
        finally:
            torch.backends.cuda.enable_flash_sdp(True)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", by_mask)
    config = heads.BERT | {"hidden_size": 32, "num_hidden_layers": 2}
    for seed in range(8):
        torch.manual_seed(seed)
        if is_causal:
            model = hf.LlamaForCausalLM(hf.LlamaConfig(**config, num_key_value_heads=1))
        else:
            model = hf.BertForMaskedLM(hf.BertConfig(**config))
        lengths = torch.randint(5, 60, (30,)).tolist()
        trainer = Uncounted(
            model.to(dtype),
            heads.arguments(tmp_path, bf16=dtype == torch.float32),
            heads.collate,
            [heads.tokens(n) for n in lengths],
            batching={"sizes": lengths, "max_total": 240, "padded": True},
        )
        trainer.train()
        assert trainer._unit.name == ("shifted_labels" if is_causal else "labels")

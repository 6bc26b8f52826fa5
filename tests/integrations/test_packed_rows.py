"""Packed rows keep their samples apart."""

import os

import pytest
import torch
import transformers
from oracle import heavy_tailed
from tiny_models import PACKABLE, causal, logits_alone, logits_by_sample, samples

from evenbatch import DistributedBatchSampler, PlanError
from evenbatch.integrations.transformers import EvenBatchTrainer, PackedCollator, check_packing

pytestmark = pytest.mark.skipif(
    transformers.__version__.startswith("4.4"), reason="this transformers has no packed rows"
)

LENGTHS = [9, 4, 12, 2, 7]
COLLATORS = [PackedCollator(), PackedCollator(rows=2), PackedCollator(16, rows=4, max_samples=8)]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", PACKABLE)
@torch.no_grad()
def test_logits_are_those_of_each_sample_alone(family, attention):
    model, some = causal(family, attention), samples(LENGTHS)
    check_packing(model, COLLATORS[-1])
    for collator in COLLATORS:
        packed = logits_by_sample(model, collator(some), LENGTHS)
        torch.testing.assert_close(packed, logits_alone(model, some), atol=1e-4, rtol=0)


@pytest.mark.skipif(not os.environ.get("EVENBATCH_MODEL"), reason="EVENBATCH_MODEL names no model")
@torch.no_grad()
def test_a_trained_model():
    model = transformers.AutoModelForCausalLM.from_pretrained(os.environ["EVENBATCH_MODEL"]).float()
    some = samples(LENGTHS)
    for collator in COLLATORS:
        packed = logits_by_sample(model, collator(some), LENGTHS)
        torch.testing.assert_close(packed, logits_alone(model, some), atol=1e-4, rtol=0)
    for precision in (torch.float32, torch.bfloat16):
        check_packing(model.to(precision), PackedCollator())
        with pytest.raises(PlanError, match="see each other"):
            check_packing(model, transformers.DataCollatorWithFlattening())


@pytest.mark.parametrize("family", ["bloom", "mamba"])
def test_a_model_that_leaks_is_refused(family):
    model = causal(family).train()
    with pytest.raises(PlanError, match="padded=True"):
        check_packing(model, PackedCollator())
    assert model.training


def test_the_stock_collator_and_wrong_positions_are_refused():
    with pytest.raises(PlanError, match="see each other"):
        check_packing(causal("llama"), transformers.DataCollatorWithFlattening())
    with pytest.raises(PlanError, match="first_position"):
        check_packing(causal("gpt2"), PackedCollator(first_position=2))


def test_what_variable_length_kernels_get():
    some = [
        {"input_ids": [5, 6, 7], "labels": [5, -100, 7]},
        {"input_ids": [8, 9, 0], "attention_mask": [1, 1, 0]},
    ]
    batch = PackedCollator(4, rows=3, max_samples=3)(some)
    assert batch["labels"].tolist() == [[-100, -100, 7, -100], [-100, 9, -100, -100], [-100] * 4]
    assert batch["seq_idx"].tolist() == [[0, 0, 0, 1], [2, 2, 3, 3], [4] * 4]
    assert batch["cu_seq_lens_q"].tolist() == [0, 3, 4, 6, 8, 12, 12]
    assert (batch["cu_seq_lens_k"].dtype, batch["max_length_q"]) == (torch.int32, 4)
    with pytest.raises(PlanError, match="max_total=4"):
        PackedCollator(4, rows=1)(some)


def labelled(count=60):
    some = samples(heavy_tailed(count, top=30) + 2)
    return [{**s, "labels": [-100] * (i % 3) + s["input_ids"][i % 3 :]} for i, s in enumerate(some)]


def gradient_of(model, loss):
    return torch.autograd.grad(loss, [*model.parameters()])


def mean_loss_alone(model, some):
    tensors = [{name: torch.tensor([row]) for name, row in sample.items()} for sample in some]
    counts = [PackedCollator.measure(sample)["labels"] for sample in some]
    return sum(n * model(**t).loss for n, t in zip(counts, tensors, strict=True)) / sum(counts)


def test_rows_of_one_shape_with_weights_by_labels_give_the_gradient_of_the_step():
    dataset, model, collator = labelled(), causal("llama"), PackedCollator(32, rows=2)
    options = {"max_total": {"input_ids": 32}, "rows": 2, "accumulation_steps": 2}
    sampler = DistributedBatchSampler(dataset, measure=PackedCollator.measure, **options)
    batches = [[dataset[i] for i in batch] for batch in sampler]
    assert {collator(batch)["input_ids"].shape for batch in batches} == {(2, 32)}
    weighted = zip(sampler.loss_weights("labels", "step")[:2], batches, strict=False)
    loss = sum(weight * model(**collator(batch)).loss for weight, batch in weighted)
    expected = mean_loss_alone(model, batches[0] + batches[1])
    torch.testing.assert_close(gradient_of(model, loss), gradient_of(model, expected))


def new_trainer(model, folder, collator, batching, **more):
    options = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "save_strategy": "no"}
    arguments = transformers.TrainingArguments(str(folder), **options, **quiet, **more)
    return EvenBatchTrainer(
        model,
        arguments,
        collator,
        labelled(),
        batching={"measure": lambda s: len(s["input_ids"]), **batching},
    )


def pad(some):
    rows = {name: [torch.tensor(sample[name]) for sample in some] for name in some[0]}
    fills = {"input_ids": 0, "labels": -100}
    return {n: torch.nn.utils.rnn.pad_sequence(rows[n], True, fills[n]) for n in rows}


@pytest.mark.parametrize(
    ("collator", "batching"),
    [(PackedCollator(32), {"rows": 3}), (pad, {"padded": True, "shapes": [40], "max_total": 4000})],
)
def test_the_trainer_takes_the_right_step_in_the_plans_shape(tmp_path, collator, batching):
    trainer = new_trainer(causal("llama"), tmp_path, collator, {"max_total": 32} | batching)
    shapes = []
    trainer.model.register_forward_pre_hook(
        lambda model, _, batch: shapes.append(batch["input_ids"].shape), with_kwargs=True
    )
    trainer.train()
    model, first = causal("llama"), next(trainer.batch_sampler.plan.batches())
    gradient = gradient_of(model, mean_loss_alone(model, [labelled()[i] for i in first]))
    expected = [
        parameter - own for parameter, own in zip(model.parameters(), gradient, strict=True)
    ]
    torch.testing.assert_close([*trainer.model.parameters()], expected)
    assert shapes[-1] == ((3, 32) if "rows" in batching else (100, 40))


def test_mixed_precision_is_not_taken_for_a_leak(tmp_path):
    trainer = new_trainer(causal("gpt2"), tmp_path, PackedCollator(), {"max_total": 64}, bf16=True)
    assert trainer.train().global_step == 1


def test_the_trainer_checks_packing_by_itself(tmp_path):
    with pytest.raises(PlanError, match="BloomForCausalLM"):
        new_trainer(causal("bloom"), tmp_path, PackedCollator(), {"max_total": 64}).train()


def test_a_collator_that_begins_to_pack_in_a_later_step_is_checked_then(tmp_path):
    def collate(some):
        return (PackedCollator() if trainer.state.global_step else pad)(some)

    trainer = new_trainer(causal("bloom"), tmp_path, collate, {"batch_size": 4})
    trainer.args.max_steps = 3
    with pytest.raises(PlanError, match="BloomForCausalLM"):
        trainer.train()
    assert trainer.state.global_step > 0


def test_a_collator_that_cannot_be_tried_is_refused():
    def collate(some):
        raise ValueError("a sample has no image")

    with pytest.raises(PlanError, match=r"no image.*spot_check=False"):
        check_packing(causal("llama"), collate)


def test_the_offsets_declare_about_as_many_sequences_as_there_are_samples():
    """flash-attention's backward pass allocates memory for each, even for an empty one."""
    for count in (4, 9, 30, 100):
        batch = PackedCollator(4096, rows=4)(samples([100] * count))
        offsets = batch["cu_seq_lens_q"].tolist()
        assert count < len(offsets) - 1 < 2 * (count + 4)
        assert (offsets[0], offsets[-1]) == (0, 4 * 4096) and offsets == sorted(offsets)

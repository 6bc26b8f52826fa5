"""`EvenBatchTrainer` gives one process's gradient for every kind of head, and checks its input."""

import os
from unittest import mock

import heads
import pytest
import torch

from evenbatch import PlanError
from evenbatch.integrations.transformers import EvenBatchTrainer, _resuming

pytestmark = pytest.mark.frameworks
TOLERANCE = 1e-5


@pytest.fixture(autouse=True)
def _environment_kept():
    """An older transformers notes bf16=True there, for every later run and its processes."""
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.parametrize("kind", heads.LENGTHS)
@pytest.mark.parametrize("head", heads.HEADS)
def test_each_kind_of_head_has_the_gradient_of_one_batch(head, kind):
    assert heads.gradient_error(head, kind) < TOLERANCE


def test_a_unit_that_is_stated_for_a_librarys_loss_is_believed():
    assert heads.gradient_error("t5", "accumulation", loss_unit="samples") > 100 * TOLERANCE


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
    with pytest.raises(PlanError, match=advice):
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


def test_running_out_of_memory_ends_at_the_largest_sample(tmp_path, caplog):
    def collate(samples):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    batching = {"sizes": LENGTHS, "max_total": 60, "padded": True}
    with pytest.raises(PlanError, match="no smaller"):
        train(tmp_path, SAMPLES, batching, collate, auto_find_batch_size=True)
    assert [record.message.rpartition("=")[2] for record in caplog.records] == ["48", "42"]


def test_a_transformers_that_would_repeat_samples_does_not_retry_in_mid_run(tmp_path, monkeypatch):
    monkeypatch.setattr(_resuming, "_CAN_CHANGE_STEPS", False)
    batching = {"sizes": LENGTHS, "max_total": 60, "padded": True}

    def run(failing_step):
        given = heads.arguments(tmp_path, max_steps=3, auto_find_batch_size=True)
        trainer = EvenBatchTrainer(heads.llama(), given, heads.collate, SAMPLES, batching=batching)

        def fail_once(*_):
            if trainer.state.global_step == failing_step:
                hook.remove()
                raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

        hook = trainer.model.register_forward_pre_hook(fail_once)
        trainer.train()
        return trainer

    with pytest.raises(PlanError, match=r"repeat samples\. Start anew with max_total=48 in"):
        run(failing_step=2)
    retried = run(failing_step=0)  # before the first step, there is nothing to repeat
    assert retried.state.global_step == 3
    assert max(len(b) * max(LENGTHS[i] for i in b) for b in retried.batch_sampler) <= 48


def test_a_doubtful_error_is_raised_as_it_is_once_no_smaller_batch_helps(tmp_path, caplog):
    def collate(samples):
        raise RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED")

    batching = {"sizes": LENGTHS, "max_total": 60, "padded": True}
    with pytest.raises(RuntimeError, match="CUFFT_ALLOC_FAILED"):
        train(tmp_path, SAMPLES, batching, collate, auto_find_batch_size=True)
    assert len(caplog.records) == 2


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

"""Planned evaluation gives what the stock Trainer gives with the whole set as one batch."""

import datasets
import evaluations
import heads
import numpy as np
import pytest
import tiny_models
import torch
import transformers
from evaluations import CAP, HEADS, LENGTHS

from evenbatch import PlanError
from evenbatch.integrations.transformers import (
    EvenBatchSeq2SeqTrainer,
    EvenBatchTrainer,
    PackedCollator,
)

pytestmark = pytest.mark.frameworks


def assert_like_stock(found, head, folder):
    (ours, tokens), (stock, whole) = found, evaluations.predicted(head, folder, False)
    assert tokens <= CAP < whole
    for name in ("test_loss", "test_accuracy"):
        assert ours.metrics[name] == pytest.approx(stock.metrics[name], rel=1e-5)
    np.testing.assert_array_equal(ours.label_ids, stock.label_ids)
    logits = [out.predictions[0] if head == "t5" else out.predictions for out in (ours, stock)]
    real = stock.label_ids != -100
    np.testing.assert_allclose(logits[0][real], logits[1][real], atol=1e-5)


@pytest.mark.parametrize("head", HEADS)
def test_one_rank(head, tmp_path):
    assert_like_stock(evaluations.predicted(head, tmp_path, True), head, tmp_path)


def test_the_trainers_own_batches_on_request_and_single_samples_where_sizes_are_unknown(tmp_path):
    whole = len(LENGTHS) * max(LENGTHS)
    given = {"batching": {"sizes": [5] * 9, "max_total": CAP, "padded": True}}
    assert evaluations.predicted("causal", tmp_path, True, eval_batching=False)[1] == whole
    single = evaluations.predicted("causal", tmp_path, True, **given)
    assert single[1] == 0
    assert_like_stock(single, "causal", tmp_path)
    with pytest.raises(PlanError, match="Give eval_batching a measure"):
        evaluations.predicted("causal", tmp_path, True, **given, eval_batching={"max_total": 9})
    own = {"column": "input_ids", "max_total": 60}
    assert (
        CAP < evaluations.predicted("causal", tmp_path, True, **given, eval_batching=own)[1] <= 60
    )


def test_an_output_that_is_not_by_sample_is_refused_with_a_way_to_keep_it(tmp_path):
    options = {"preprocess_logits_for_metrics": lambda logits, _: (logits, torch.zeros(17))}
    with pytest.raises(PlanError, match=r"no row for each.*'max_samples': 1"):
        evaluations.predicted("causal", tmp_path, True, **options)
    options["eval_batching"] = {"max_samples": 1}
    output, _ = evaluations.predicted("causal", tmp_path, True, **options)
    assert [len(part) for part in output.predictions] == [len(LENGTHS), 17 * len(LENGTHS)]


def test_packed_rows_give_a_row_for_each_sample(tmp_path):
    model, samples = tiny_models.causal("llama"), tiny_models.samples(LENGTHS)
    batching = {"max_total": CAP, "column": "input_ids", "rows": 2}
    trainer = EvenBatchTrainer(
        model, heads.arguments(tmp_path), PackedCollator(CAP), batching=batching
    )
    output = trainer.predict(samples)
    for row, alone in zip(
        output.predictions, tiny_models.logits_alone(model, samples), strict=True
    ):
        np.testing.assert_allclose(row[: len(alone)], alone.detach(), atol=1e-5)
    assert trainer.evaluate(samples)["eval_loss"] == pytest.approx(output.metrics["test_loss"])


def test_sequence_to_sequence_caps_both_sides_and_generates_in_order(tmp_path):
    torch.manual_seed(0)
    rows = [heads.text(n, heads.ids(22 - n)) for n in LENGTHS]
    dataset = datasets.Dataset.from_list(rows).with_format("torch")
    model, largest = heads.t5(), []

    def collate(some):
        batch = heads.collate(some)
        largest.extend(batch[name].numel() for name in ("input_ids", "labels") if len(some) > 2)
        return batch

    usual = {"use_cpu": True, "report_to": [], "save_strategy": "no", "num_train_epochs": 1}
    usual |= {"predict_with_generate": True, "generation_max_length": 6, "disable_tqdm": True}
    arguments = transformers.Seq2SeqTrainingArguments(str(tmp_path), **usual)
    trainer = EvenBatchSeq2SeqTrainer(
        model, arguments, collate, dataset, batching={"max_total": 60}
    )
    trainer.train()
    ours = trainer.predict(dataset).predictions
    assert max(largest) <= 60
    stock = transformers.Seq2SeqTrainer(model, arguments, heads.collate).predict(dataset)
    np.testing.assert_array_equal(ours, stock.predictions)

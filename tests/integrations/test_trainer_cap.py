"""With its defaults the Trainer keeps the cap, and where it cannot, it says so."""

import datasets
import one_step
import peft
import pytest
import tokenizers
import torch
import transformers
from contract.adapters import families, text
from one_step import trainer_for

from evenbatch import PlanError
from evenbatch.integrations.transformers import PackedCollator, check_packing

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("error:::evenbatch")]
CAP, EPOCH = 96, {"max_steps": -1, "num_train_epochs": 1, "learning_rate": 0.01}
LENGTHS = [text.length(i) for i in text.TRAIN]


def tokenizer():
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>")


def dataset_of(model, **columns):
    dataset = datasets.Dataset.from_list(one_step.samples_for(model))
    for name, column in columns.items():
        dataset = dataset.add_column(name, column)
    return dataset


def tokens_by_pass(trainer):
    """Return a list that gets the tokens of each pass through the model's first layer."""
    totals = []
    layer = next(part for name, part in trainer.model.named_modules() if name.endswith(".0"))
    layer.register_forward_pre_hook(lambda _, given: totals.append(given[0].shape[:2].numel()))
    return totals


def capped(folder, model, dataset, batching=None, settings=None, **options):
    batching = {"max_total": CAP} | (batching or {})
    settings = EPOCH | (settings or {})
    return trainer_for(
        folder, model, samples=dataset, batching=batching, settings=settings, **options
    )


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(
    "padding", [{}, {"pad_to_multiple_of": 16}, {"padding": "max_length", "max_length": 30}]
)
def test_a_cap_alone_holds_with_transformers_collator(padding, is_stream, tmp_path):
    dataset, collator = (
        dataset_of("bert classes"),
        transformers.DataCollatorWithPadding(tokenizer(), **padding),
    )
    dataset = dataset.to_iterable_dataset() if is_stream else dataset
    settings = {"max_steps": 8} if is_stream else {}
    trainer = capped(tmp_path, "bert classes", dataset, None, settings, data_collator=collator)
    totals = tokens_by_pass(trainer)
    trainer.train()
    trainer.evaluate()
    assert 0.8 * CAP < max(totals) <= CAP


@pytest.mark.parametrize("collator", [PackedCollator(), transformers.DataCollatorWithFlattening()])
def test_a_collator_that_is_known_to_pack_is_not_counted_as_padded(collator, tmp_path):
    trainer = capped(tmp_path, "llama", dataset_of("llama"), data_collator=collator)
    assert len(trainer.batch_sampler) == -(-sum(LENGTHS) // CAP)


def test_a_users_own_packer_keeps_the_cap_and_is_checked_for_leaks(tmp_path):
    def packer(samples):
        return transformers.DataCollatorWithFlattening()(samples)

    trainer = capped(tmp_path, "llama", dataset_of("llama"), data_collator=packer)
    totals = tokens_by_pass(trainer)
    trainer.train()
    assert max(totals) <= CAP
    with pytest.raises(PlanError, match="BloomForCausalLM"):
        capped(tmp_path, "bloom", dataset_of("llama"), data_collator=packer).train()


def test_a_packer_that_cannot_be_checked_is_refused_with_a_way_past(tmp_path):
    def packer(samples):
        assert all(sample["source"] for sample in samples)
        return PackedCollator()(samples)

    dataset = dataset_of("llama", source=["web"] * text.SAMPLES)
    with pytest.raises(PlanError, match=r"cannot be checked.*spot_check=False"):
        capped(tmp_path, "llama", dataset, data_collator=packer).train()
    capped(tmp_path, "llama", dataset, data_collator=packer, spot_check=False).train()
    with pytest.raises(PlanError, match="cannot be checked"):
        check_packing(families.model_for("llama"), packer)


def test_the_user_may_leave_padding_uncounted(tmp_path):
    trainer = capped(tmp_path, "llama", dataset_of("llama"), {"padded": False})
    with pytest.warns(UserWarning, match="padded=True"):
        trainer.train()
    assert trainer.state.global_step == -(-sum(LENGTHS) // CAP)


def test_a_fixed_count_is_not_sorted_by_length_unasked(tmp_path):
    def batches(**options):
        batching = {"batch_size": 4, **options}
        return list(
            trainer_for(
                tmp_path, "llama", samples=dataset_of("llama"), batching=batching
            ).batch_sampler
        )

    assert batches() == batches(padded=False) != batches(padded=True)


def test_a_column_that_undercounts_is_an_error(tmp_path):
    dataset = dataset_of("llama", length=[n // 2 for n in LENGTHS])
    trainer = capped(tmp_path, "llama", dataset, settings={"remove_unused_columns": True})
    totals = tokens_by_pass(trainer)
    for call in (trainer.train, trainer.evaluate, lambda: trainer.predict(dataset)):
        with pytest.raises(PlanError, match="'column': 'input_ids'"):
            call()
    assert max(totals, default=0) <= CAP
    settings = {"remove_unused_columns": True}
    capped(tmp_path, "llama", dataset, {"column": "input_ids"}, settings).predict(dataset)
    capped(tmp_path, "llama", dataset, None, settings, spot_check=False).predict(dataset)


@pytest.mark.parametrize(
    "batching",
    [{}, {"sizes": LENGTHS}, {"sharded": False}, {"shapes": 2}, {"pad_to_multiple_of": 8}],
)
def test_virtual_tokens_count_towards_the_cap(batching, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=20)
    model = peft.get_peft_model(families.model_for("llama"), config)
    settings = {"max_steps": 9} if "sharded" in batching else {}
    trainer = capped(tmp_path, model, dataset_of("llama"), batching, settings)
    totals = tokens_by_pass(trainer)
    trainer.train()
    trainer.evaluate()
    assert CAP / 2 < max(totals) <= CAP


def test_the_cap_holds_for_a_decoder_too(tmp_path):
    rows = [{"input_ids": [5, 6, 7], "labels": [8] * length} for length in LENGTHS]
    trainer = capped(tmp_path, "t5 pairs", datasets.Dataset.from_list(rows))
    assert max(batch["labels"].numel() for batch in trainer.get_train_dataloader()) <= CAP


def test_no_column_is_guessed(tmp_path):
    dataset = datasets.Dataset.from_dict(
        {"name": [*map(str, text.TRAIN)], "y": [1 + i % 2 for i in text.TRAIN]}
    )
    dataset.set_transform(
        lambda rows: {
            "input_ids": [text.tokens(int(i)) for i in rows["name"]],
            "labels": [y - 1 for y in rows["y"]],
        }
    )
    with pytest.raises(PlanError, match=r"(?s)'column': 'input_ids'.*'measure'"):
        capped(tmp_path, "bert classes", dataset).train()
    for batching in ({"column": "input_ids"}, None):  # evaluation can do without sizes
        trainer = capped(tmp_path, "bert classes", dataset, batching)
        totals = tokens_by_pass(trainer)
        trainer.train() if batching else trainer.evaluate()
        assert max(totals) <= CAP


def test_fewer_sizes_than_samples_are_an_error(tmp_path):
    with pytest.raises(PlanError, match=r"20 sizes for the dataset's 24.*Subset"):
        capped(tmp_path, "llama", dataset_of("llama"), {"sizes": LENGTHS[:20]}).train()
    first = torch.utils.data.Subset(one_step.samples_for("llama"), range(20))
    capped(tmp_path, "llama", first, {"sizes": LENGTHS[:20]}).train()


def test_fewer_sizes_are_an_error_in_a_resumed_run_of_0_3_too(tmp_path):
    """With the `Subset` that the error advises, the run goes on with its own batches."""
    samples = one_step.samples_for("llama")
    first = torch.utils.data.Subset(samples, range(20))
    batching = {"sizes": LENGTHS[:20], "padded": True}
    settings = {"save_strategy": "steps", "save_steps": 2}

    def batches_of(dataset, checkpoint=None):
        trainer = capped(tmp_path, "llama", dataset, batching, settings, spot_check=False)
        totals = tokens_by_pass(trainer)
        trainer.train(checkpoint and str(checkpoint))
        return totals

    whole, checkpoint = batches_of(first), tmp_path / "checkpoint-2"
    (checkpoint / "evenbatch-run.json").unlink()  # 0.3 stored a position, and no such record
    with pytest.raises(PlanError, match=r"20 sizes for the dataset's 24.*Subset"):
        batches_of(samples, checkpoint)
    assert batches_of(first, checkpoint) == whole[2:] != []

"""A user's overrides and callbacks run in our trainer as they do in the stock one."""

import functools
import itertools

import datasets
import one_step
import pytest
import torch
import transformers
from contract.adapters import families, text
from one_step import TOLERANCE, error_of, trainer_for
from torch.utils.data import SequentialSampler

import evenbatch
from evenbatch import PlanError
from evenbatch.integrations.transformers import PackedCollator, check_packing

pytestmark = pytest.mark.frameworks
CAP = {"max_total": text.CAP, "column": "input_ids"}


def error_with(folder, model, *mixins, **options):
    return error_of(lambda stock: trainer_for(folder, model, *mixins, is_stock=stock, **options))


def ids_in(batch):
    return (batch["input_ids"][:, 0] - text.FIRST_ID).tolist()


def test_nothing_runs_the_model_or_the_loss_but_once_for_each_batch(tmp_path):
    class Counting:
        def compute_loss(self, model, inputs, *args, **kwargs):
            losses.append(ids_in(inputs))
            return super().compute_loss(model, inputs, *args, **kwargs)

    for mixins, unit in [((), None), ((Counting,), "shifted_labels")]:
        losses, passes = [], []
        trainer = trainer_for(tmp_path, "llama", *mixins, loss_unit=unit)
        trainer.model.register_forward_pre_hook(
            lambda model, _, batch, passes=passes: passes.append((model.training, ids_in(batch))),
            with_kwargs=True,
        )
        trainer.train()
        planned = [batch.tolist() for batch in trainer.batch_sampler.plan.batches()]
        assert passes == [(True, batch) for batch in planned]
        assert losses == (planned if mixins else [])


@pytest.mark.parametrize("model", ["llama", "bert tags"])
def test_training_step_gets_each_real_batch(model, tmp_path):
    class Editing:
        def training_step(self, model, inputs, num_items_in_batch=None):
            inputs["input_ids"] = inputs["input_ids"].masked_fill(inputs["labels"] % 5 == 1, 3)
            return super().training_step(model, inputs, num_items_in_batch)

    assert error_with(tmp_path, model, Editing) < TOLERANCE


class DroppingLabels:
    def training_step(self, model, inputs, num_items_in_batch=None):
        inputs["labels"][inputs["labels"] % 3 == 0] = -100
        return super().training_step(model, inputs, num_items_in_batch)


def test_labels_that_are_dropped_after_the_count_are_exact_or_refused(tmp_path):
    assert error_with(tmp_path, "llama", DroppingLabels) < TOLERANCE
    with pytest.raises(PlanError, match=r"DroppingLabels\.training_step changes how many labels"):
        trainer_for(tmp_path, "bert tags", DroppingLabels).train()

    class DroppingEarlier:
        def get_batch_samples(self, *arguments):
            batches, count = super().get_batch_samples(*arguments)
            for batch in batches:
                batch["labels"][batch["labels"] % 3 == 0] = -100
            return batches, count

    assert error_with(tmp_path, "bert tags", DroppingEarlier) < TOLERANCE


@pytest.mark.parametrize("model", ["llama", "bert tags"])
def test_every_backward_pass_gets_its_batchs_weight(model, tmp_path):
    class Twice:
        def training_step(self, model, inputs, *args):
            loss = super().training_step(model, dict(inputs), *args)
            changed = inputs | {"input_ids": inputs["input_ids"].clamp(max=50)}
            return loss + super().training_step(model, changed)

    assert error_with(tmp_path, model, Twice) < TOLERANCE


class OwnBackward:
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.backward(loss := model(**inputs).loss)
        return loss.detach()


def in_chunks(trainer, loss):
    cut = loss.detach().requires_grad_()
    (2 * cut).backward()
    loss.backward(cut.grad)


@pytest.mark.parametrize(
    "backward",
    [lambda t, loss: t.accelerator.backward(loss), lambda _, loss: loss.backward(), in_chunks],
)
def test_a_step_with_its_own_backward_pass_needs_a_unit_and_is_then_exact(backward, tmp_path):
    own = type("Own", (OwnBackward,), {"backward": backward})
    with pytest.raises(PlanError, match=r"OwnBackward\.training_step makes a backward pass"):
        trainer_for(tmp_path, "bert tags", own).train()
    assert error_with(tmp_path, "bert tags", own, loss_unit="labels") < TOLERANCE


def test_gradients_that_are_set_by_hand_are_refused_unless_they_need_no_weight(tmp_path):
    class ByHand(OwnBackward):
        def backward(self, loss):
            parameters = [*self.model.classifier.parameters()]
            for each, gradient in zip(
                parameters, torch.autograd.grad(loss, parameters), strict=True
            ):
                each.grad = gradient

    with pytest.raises(PlanError, match="without a backward pass"):
        trainer_for(tmp_path, "bert tags", ByHand, loss_unit="labels").train()
    advised = {"batch_size": text.SAMPLES, "drop_last": True, "column": "input_ids"}
    assert (
        error_with(tmp_path, "bert tags", ByHand, loss_unit="batch", batching=advised) < TOLERANCE
    )


def test_an_override_of_get_batch_samples_gets_the_real_batches_and_may_count_anew(tmp_path):
    class Halving:
        def get_batch_samples(self, *arguments):
            batches, _ = super().get_batch_samples(*arguments)
            for batch in batches:
                batch["labels"][:, 1::2] = -100
            return batches[::-1], sum(batch["attention_mask"].sum() for batch in batches)

    assert error_with(tmp_path, "llama", Halving) < TOLERANCE
    assert error_with(tmp_path, "bert masked", Halving) < TOLERANCE


def test_a_loss_that_divides_by_a_kept_count_of_the_step_is_refused_or_a_sum(tmp_path):
    class Keeping:
        def get_batch_samples(self, *arguments):
            batches, self.count = super().get_batch_samples(*arguments)
            return batches, self.count

        def compute_loss(self, model, inputs, *_, **__):
            logits, labels = model(**inputs).logits[:, :-1], inputs["labels"][:, 1:]
            return (
                torch.nn.functional.cross_entropy(logits.mT, labels, reduction="sum") / self.count
            )

    with pytest.raises(PlanError, match="own count"):
        trainer_for(tmp_path, "llama", Keeping, loss_unit="shifted_labels").train()
    assert error_with(tmp_path, "llama", Keeping, loss_unit="sum") < TOLERANCE


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("way", ["prediction_step", "hook", "callback"])
def test_what_the_users_code_collects_in_an_evaluation_is_in_order(way, is_stream, tmp_path):
    seen = []

    class Collecting:
        def prediction_step(self, model, inputs, *arguments, **options):
            assert inputs["input_ids"].numel() <= text.CAP
            seen.extend(ids_in(inputs))
            return super().prediction_step(model, inputs, *arguments, **options)

    class Looping(transformers.TrainerCallback):
        def on_evaluate(self, *_, eval_dataloader, **__):
            seen.extend(i for batch in eval_dataloader for i in ids_in(batch))

    trainer = trainer_for(
        tmp_path, "llama", *[Collecting] * (way == "prediction_step"), batching=CAP
    )
    if way == "hook":
        trainer.model.register_forward_pre_hook(
            lambda _, __, batch: seen.extend(ids_in(batch)), with_kwargs=True
        )
    if way == "callback":
        trainer.add_callback(Looping())
    dataset = datasets.Dataset.from_list(trainer.eval_dataset)
    trainer.evaluate(dataset.to_iterable_dataset() if is_stream else dataset)
    assert seen == list(text.TRAIN)


def test_a_dataset_that_grows_during_a_run_is_refused(tmp_path):
    samples = one_step.samples_for("llama")

    class Growing(transformers.TrainerCallback):
        def on_epoch_end(self, *_, **__):
            samples.append(samples[0])

    settings = {"max_steps": -1, "num_train_epochs": 2}
    with pytest.raises(PlanError, match="had 24 samples and now has 25"):
        trainer_for(
            tmp_path, "llama", samples=samples, settings=settings, callbacks=[Growing()]
        ).train()


def test_a_sampler_is_not_trusted_for_its_name(tmp_path):
    class LengthGroupedSampler(SequentialSampler):
        """As LLaVA's, which keeps samples with and without images apart."""

    class Sampling:
        def _get_train_sampler(self, *_):
            return LengthGroupedSampler(self.train_dataset)

    with pytest.raises(PlanError, match=r"Sampling\._get_train_sampler.*LengthGroupedSampler"):
        trainer_for(tmp_path, "llama", Sampling).train()


class Wrapper:
    """It fetches ahead as soon as it is iterated, and passes no `set_epoch` on."""

    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        batches = iter(self.loader)
        return itertools.chain([next(batches)], batches)


class Wrapping:
    def get_train_dataloader(self):
        return Wrapper(super().get_train_dataloader())


class Looking(transformers.TrainerCallback):
    def look(self, args, state, control, train_dataloader, **_):
        assert next(iter(train_dataloader))["input_ids"].numel() <= text.CAP
        if getattr(train_dataloader, "batch_sampler", None):
            train_dataloader.batch_sampler.set_epoch(7)
            assert sum(map(len, self.trainer.batch_sampler)) <= text.SAMPLES

    on_train_begin = on_epoch_begin = on_step_begin = on_step_end = on_save = look


class Counting:
    """A source that keeps its own position."""

    place = 0

    def __iter__(self):
        while True:
            self.place += 1
            yield text.causal_sample(self.place % text.SAMPLES)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


SOURCES = {
    "plan": lambda: one_step.samples_for("llama"),
    "stream": lambda: datasets.Dataset.from_list(
        one_step.samples_for("llama")
    ).to_iterable_dataset(),
    "position": Counting,
}


@pytest.mark.parametrize(
    ("source", "mixins", "workers"),
    [
        ("plan", (), 0),
        ("plan", (), 1),
        ("plan", (Wrapping,), 0),
        ("stream", (), 0),
        ("position", (), 0),
    ],
)
def test_a_look_at_the_loader_moves_nothing(source, mixins, workers, tmp_path):
    def batches(looks, resumes=None):
        settings = {"max_steps": 9, "save_strategy": "steps", "save_steps": 2}
        settings |= {
            "dataloader_num_workers": workers,
            "dataloader_persistent_workers": workers > 0,
        }
        batching = CAP if source == "plan" else CAP | {"buffer": 8}
        options = {"settings": settings, "samples": SOURCES[source](), "batching": batching}
        trainer, seen = trainer_for(tmp_path, "llama", *mixins * looks, **options), []
        trainer.model.register_forward_pre_hook(
            lambda _, __, batch: seen.append(ids_in(batch)), with_kwargs=True
        )
        if looks:
            trainer.add_callback(callback := Looking())
            callback.trainer = trainer
        trainer.train(resumes and str(tmp_path / f"checkpoint-{resumes}"))
        return seen

    whole = batches(looks=False)
    assert batches(looks=True) == whole
    assert batches(looks=True, resumes=2) == whole[2:]
    assert batches(looks=False, resumes=4) == whole[4:]


def test_a_look_at_a_source_that_can_be_read_only_once_is_refused(tmp_path):
    samples = iter(one_step.samples_for("llama"))
    trainer = trainer_for(tmp_path, "llama", samples=samples, batching=CAP, callbacks=[Looking()])
    with pytest.raises(PlanError, match="would take samples from training"):
        trainer.train()


@pytest.mark.parametrize("source", ["plan", "stream"])
def test_our_loaders_have_a_dataloaders_attributes(source, tmp_path):
    names = "dataset collate_fn batch_size sampler batch_sampler num_workers pin_memory drop_last"
    found = []

    class Reading(transformers.TrainerCallback):
        def on_prediction_step(self, *_, train_dataloader, eval_dataloader, **__):
            for loader in (train_dataloader, eval_dataloader):
                found.append([getattr(loader, name) for name in names.split()])
                assert (
                    loader.collate_fn([text.causal_sample(0)]).keys() == next(iter(loader)).keys()
                )

    options = {"samples": SOURCES[source](), "batching": CAP}
    settings = {"eval_strategy": "steps", "eval_steps": 1}
    looked, plain = (
        trainer_for(tmp_path, "llama", callbacks=callbacks, settings=settings, **options)
        for callbacks in ([Reading()], [])
    )
    for trainer in (looked, plain):
        trainer.train()
    assert (
        found
        and looked.state.log_history[0]["eval_loss"] == plain.state.log_history[0]["eval_loss"]
    )


class Swapping(transformers.LlamaForCausalLM):
    """As with `use_kernels=True`, a change of mode swaps a kernel."""

    kernel = "training"

    def train(self, mode=True):
        self.kernel = "training" if mode else "inference"
        return super().train(mode)


def test_whatever_runs_a_model_leaves_its_mode_and_its_kernels(tmp_path):
    model, samples = Swapping(families.config_of("llama")), one_step.samples_for("llama")
    model.lm_head.eval()

    def step(batch):
        model.eval()(**batch).loss.backward()

    sizes = [len(sample["input_ids"]) for sample in samples]
    for run in (
        functools.partial(check_packing, model, PackedCollator()),
        trainer_for(tmp_path, model, samples=samples).check_loss,
        lambda: evenbatch.calibrate(step, samples, text.collate, "2MB", state=model, sizes=sizes),
    ):
        run()
        assert (model.kernel, model.model.training, model.lm_head.training) == (
            "training",
            True,
            False,
        )


def test_labels_that_are_dropped_after_a_function_has_counted_them_are_refused(tmp_path):
    def labelled(batch):
        return (batch["labels"] != -100).sum()

    with pytest.raises(PlanError, match="changes how many labels"):
        trainer_for(tmp_path, "bert tags", DroppingLabels, loss_unit=labelled).train()


def test_an_override_that_counts_its_calls_acts_once_a_step(tmp_path):
    ends = []

    class Counting:
        def training_step(self, *arguments):
            ends.append((len(ends) + 1) % self.args.gradient_accumulation_steps == 0)
            return super().training_step(*arguments)

    settings = {"gradient_accumulation_steps": 3, "max_steps": 1}
    trainer_for(tmp_path, "llama", Counting, batching=CAP, settings=settings).train()
    assert ends == [False, False, True]


def test_a_mean_by_row_is_not_taken_for_a_count_of_the_step():
    length = 5
    from evenbatch.integrations.transformers._loss_graph import divisors_of_sums

    losses = torch.ones(1, length, requires_grad=True)
    assert not divisors_of_sums((losses.sum(1) / torch.tensor([length])).mean())
    assert not divisors_of_sums(losses.exp()[0, 0] / 2)
    assert divisors_of_sums(losses.sum() / length) == {length}


@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_that_changes_the_loss_needs_a_unit_and_is_then_exact(in_place, tmp_path):
    def doubled(model, _, output):
        output["loss"] = output.loss.mul_(2) if in_place else 2 * output.loss

    def make(is_stock, unit="shifted_labels"):
        trainer = trainer_for(tmp_path, "llama", is_stock=is_stock, loss_unit=unit)
        trainer.model.register_forward_hook(doubled)
        return trainer

    with pytest.raises(PlanError, match="A forward hook changes the loss"):
        make(False, unit=None).train()
    assert error_of(make) < TOLERANCE

"""A loss that the user wrote is exact with its unit, is refused without one, and can be checked."""

import ast
import functools
import re

import heads
import one_step
import peft
import pytest
import torch
import transformers
from contract.adapters import families, text
from contract.rows import losses as rows
from one_step import TOLERANCE, error_of, trainer_for
from own_losses import LOSSES, by_token, class_weights_for, run

from evenbatch import PlanError

pytestmark = pytest.mark.frameworks
CUT = [name for name, loss in LOSSES.items() if loss.unit != "batch"]


def with_loss(folder, name, is_stock=False, mixins=(), **options):
    loss = LOSSES[name]
    model = families.model_for(loss.model)
    own, arguments = loss.set_up(model, is_stock)
    options = {"loss_unit": loss.unit, "samples": [*map(loss.sample, text.TRAIN)]} | options
    return trainer_for(folder, model, *mixins, *own, is_stock=is_stock, **arguments | options)


def test_the_contract_has_rows_for_every_loss():
    assert {name: loss.model for name, loss in LOSSES.items()} == rows.MODEL_OF
    assert len(LOSSES) >= 20


@pytest.mark.parametrize("name", CUT)
def test_a_stated_loss_has_the_update_and_the_eval_loss_of_one_batch(name, tmp_path):
    assert error_of(functools.partial(with_loss, tmp_path, name)) < TOLERANCE
    ours, stock = (
        with_loss(tmp_path, name, each).evaluate()["eval_loss"] for each in (False, True)
    )
    assert ours * (text.SAMPLES if LOSSES[name].unit == "sum" else 1) == pytest.approx(stock, 1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_an_unstated_loss_is_refused_before_it_runs(name, tmp_path):
    trainer, passes = with_loss(tmp_path, name, loss_unit=None), []
    trainer.model.register_forward_pre_hook(lambda *_: passes.append(1))
    author = LOSSES[name].place if "backward" not in LOSSES[name].place else "compute_loss"
    for call in (trainer.train, trainer.evaluate):
        with pytest.raises(PlanError, match=rf"(?s){author} computes the loss.*\"shifted_labels\""):
            call()
    assert not passes


def test_a_stated_unit_is_believed(tmp_path):
    make = functools.partial(with_loss, tmp_path, "a mean over tokens", loss_unit="samples")
    assert error_of(make) > 100 * TOLERANCE


def test_a_loss_that_divides_by_the_count_is_exact_under_any_unit(tmp_path):
    for unit in ("samples", "size", "shifted_labels"):
        make = functools.partial(
            with_loss, tmp_path, "divided by the trainers count", loss_unit=unit
        )
        assert error_of(make) < TOLERANCE


def test_a_mean_that_is_divided_by_the_accumulation_has_the_stock_update(tmp_path):
    options = {"settings": {"gradient_accumulation_steps": 4}}
    options["batching"] = {"global_batch_size": text.SAMPLES, "column": "input_ids"}
    make = functools.partial(with_loss, tmp_path, "divided by the accumulation", **options)
    assert error_of(make) < TOLERANCE


def test_each_term_is_logged_as_that_of_the_whole_step(tmp_path):
    trainer = with_loss(tmp_path, "intent and slots", settings={"logging_steps": 1})
    whole = families.collate(trainer.train_dataset)
    terms, _ = LOSSES["intent and slots"].compute(trainer, trainer.model, whole, None)
    metrics = trainer.evaluate()
    trainer.train()
    for name, term in terms.items():
        assert metrics[f"eval_{name}_loss"] == pytest.approx(term.item(), 1e-5)
        assert trainer.state.log_history[0][f"{name}_loss"] == pytest.approx(term.item(), 1e-5)


def test_terms_also_work_on_the_trainers_own_evaluation_batches(tmp_path):
    settings = {"per_device_eval_batch_size": 99}
    ours = with_loss(tmp_path, "intent and slots", eval_batching=False, settings=settings)
    stock = with_loss(tmp_path, "intent and slots", is_stock=True)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"])


@pytest.mark.parametrize(
    ("name", "unit", "message"),
    [
        ("a mean over tokens", "tokens", "must be one of"),
        ("a mean over tokens", 3, "must be one of"),
        ("a mean over tokens", {}, "must be one of"),
        ("a mean over tokens", {"a": "labels"}, "returns a single loss"),
        ("a mean over tokens", lambda batch: batch["labels"] != -100, r"Add \.sum"),
        ("a mean over tokens", lambda batch: batch["w"].sum(), "remove_unused_columns=False"),
        ("intent and slots", "labels", "must be a dict"),
        ("intent and slots", {"intent": "samples"}, r"returns the terms \['intent', 'slots'\]"),
        ("class weights", "samples", "class weights"),
        ("class weights of tokens", "labels", "class weights"),
        ("in batch negatives", "batch", "batch_size in place of a cap"),
    ],
)
def test_a_unit_that_cannot_be_right_stops_the_run_before_a_step(name, unit, message, tmp_path):
    trainer = None
    with pytest.raises(PlanError, match=message):
        trainer = with_loss(tmp_path, name, loss_unit=unit)
        trainer.train()
    assert trainer is None or trainer.state.global_step == 0


def test_batches_count_equally_as_in_the_stock_trainer(tmp_path):
    options = {"batching": {"batch_size": 6, "column": "input_ids"}}
    options["settings"] = {"gradient_accumulation_steps": 4}
    ours = with_loss(tmp_path, "in batch negatives", **options)
    model, loss = families.model_for("llama"), LOSSES["in batch negatives"]
    for batch in ours.batch_sampler.plan.batches():
        collated = families.collate([loss.sample(i) for i in batch.tolist()])
        (loss.compute(None, model, collated, None)[0] / 4).backward()
    expected = -heads.flat(parameter.grad for parameter in model.parameters())
    assert (one_step.update_of(ours) - expected).norm() < TOLERANCE * expected.norm()


def test_any_other_way_to_put_a_loss_into_a_model_is_seen(tmp_path):
    def assigned(name, value):
        model = families.model_for("llama")
        setattr(model, name, value(model))
        return model

    def wrapped_forward(model):
        stock = model.forward
        return functools.wraps(stock)(lambda *args, **kwargs: stock(*args, **kwargs))

    class LlamaForCausalLM(transformers.LlamaForCausalLM):  # a copy that keeps the name
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    own = LlamaForCausalLM(families.config_of("llama"))
    for model, author in [
        (assigned("loss_function", lambda _: lambda **_: 0), "loss_function"),
        (assigned("forward", wrapped_forward), "assigned to LlamaForCausalLM.forward"),
        (own, "LlamaForCausalLM.forward"),
        (peft.get_peft_model(own, peft.LoraConfig()), "LlamaForCausalLM.forward"),
    ]:
        with pytest.raises(PlanError, match=author):
            trainer_for(tmp_path, model, samples=one_step.samples_for("llama")).train()


def test_a_subclass_of_a_model_that_leaves_its_loss_alone_needs_no_unit(tmp_path):
    class Named(transformers.BertForTokenClassification):
        def describe(self):
            return "mine"

    def make(is_stock):
        model = families.model_for("bert tags")
        model.__class__ = Named
        torch.nn.init.zeros_(model.classifier.weight)  # then all samples have the same loss
        samples = one_step.samples_for("bert tags")
        return trainer_for(tmp_path, model, is_stock=is_stock, samples=samples)

    assert error_of(make) < TOLERANCE


def test_a_librarys_loss_of_two_terms_takes_no_single_unit(tmp_path):
    def make(is_stock, **options):
        torch.manual_seed(0)
        model = transformers.BertForPreTraining(families.config_of("bert"))
        samples = one_step.samples_for("bert masked")
        samples = [s | {"next_sentence_label": i % 2} for i, s in enumerate(samples)]
        return trainer_for(tmp_path, model, is_stock=is_stock, samples=samples, **options)

    assert error_of(make) < TOLERANCE
    losses = [make(is_stock).evaluate()["eval_loss"] for is_stock in (False, True)]
    assert losses[0] == pytest.approx(losses[1], 1e-5)
    with pytest.raises(PlanError, match="Remove loss_unit"):
        make(False, loss_unit="labels").train()


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_virtual_tokens_leave_the_loss_that_of_the_stock_trainer(kind, tmp_path):
    def make(is_stock):
        config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=5)
        model = peft.get_peft_model(families.model_for("llama"), config)
        samples = [{"input_ids": text.tokens(i), "labels": text.tokens(i)} for i in text.TRAIN]
        return trainer_for(tmp_path, model, is_stock=is_stock, samples=samples)

    assert error_of(make) < TOLERANCE
    losses = [make(is_stock).evaluate()["eval_loss"] for is_stock in (False, True)]
    assert losses[0] == pytest.approx(losses[1], 1e-5)


def test_a_prediction_step_with_a_loss_of_its_own_needs_a_unit(tmp_path):
    class Predicting:
        def prediction_step(self, model, inputs, *_, **__):
            return by_token(run(model, inputs).logits, inputs["labels"]).detach(), None, None

    with pytest.raises(PlanError, match=r"Predicting\.prediction_step.*eval_batching=False"):
        trainer_for(tmp_path, "bert tags", Predicting).evaluate()
    ours = trainer_for(tmp_path, "bert tags", Predicting, loss_unit="labels").evaluate()
    stock = trainer_for(tmp_path, "bert tags", is_stock=True).evaluate()
    assert ours["eval_loss"] == pytest.approx(stock["eval_loss"], 1e-5)


def test_prediction_without_labels_needs_no_unit(tmp_path):
    trainer = with_loss(tmp_path, "a mean over tokens", loss_unit=None)
    found = trainer.predict([{"input_ids": text.tokens(i)} for i in range(5)])
    assert len(found.predictions) == 5


# check_loss.


@pytest.mark.parametrize("name", [name for name in CUT if name != "cached gradients"])
def test_check_loss_passes_the_right_unit(name, tmp_path):
    with_loss(tmp_path, name).check_loss()


# No entry of a batch gives what these divide by, or the first pass has taken the gradient away.
UNNAMED = {"a weight for each token", "a term that most batches lack", "two tokens ahead"}
UNNAMED |= {"missing targets"}


@pytest.mark.parametrize("name", CUT)
def test_check_loss_names_a_unit_that_makes_training_exact(name, tmp_path):
    with pytest.raises(PlanError) as refusal:
        with_loss(tmp_path, name, loss_unit=None).check_loss()
    advice = re.search(r"^  loss_unit=(.*)$", str(refusal.value), re.M)
    if name in UNNAMED:
        assert advice is None and "No usual unit fits" in str(refusal.value)
        return
    classes = 2 if LOSSES[name].model == "bert classes" else text.VOCABULARY
    unit = eval(advice[1], {"weight": class_weights_for(torch.zeros(1), classes)})
    assert error_of(functools.partial(with_loss, tmp_path, name, loss_unit=unit)) < TOLERANCE


def test_check_loss_finds_a_wrong_unit_and_a_loss_of_a_batch(tmp_path):
    with pytest.raises(PlanError, match=r"(?s)changes by \d+.*loss_unit='labels'"):
        with_loss(tmp_path, "a mean over tokens", loss_unit="samples").check_loss()
    with pytest.raises(PlanError, match=r"(?s)changes by \d+.*its unit is 'batch'"):
        with_loss(tmp_path, "in batch negatives", loss_unit="samples").check_loss()
    swapped = {"intent": "labels", "slots": "samples"}
    with pytest.raises(PlanError) as refusal:
        with_loss(tmp_path, "intent and slots", loss_unit=swapped).check_loss()
    advice = str(refusal.value).rpartition("loss_unit=")[2]
    assert ast.literal_eval(advice) == LOSSES["intent and slots"].unit


def test_check_loss_sees_a_term_for_training_alone_despite_dropout_and_random_masks(tmp_path):
    class Own:
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            return outputs.loss + model.training * extra * outputs.logits[:, 0, 0].square().mean()

    def masking(samples):
        batch = families.collate(samples)
        batch["labels"][:, 2:].masked_fill_(torch.rand(batch["labels"][:, 2:].shape) < 0.5, -100)
        return batch

    config = families.config_of("bert", hidden_dropout_prob=0.3, num_labels=text.VOCABULARY)
    model, samples = (
        transformers.BertForTokenClassification(config),
        one_step.samples_for("bert tags"),
    )
    trainer = trainer_for(
        tmp_path, model, Own, samples=samples, data_collator=masking, loss_unit="labels"
    )
    extra = 0
    trainer.check_loss()
    extra = 5
    with pytest.raises(PlanError, match="No usual unit"):
        trainer.check_loss()


def test_check_loss_says_when_a_loss_depends_on_padding(tmp_path):
    with pytest.raises(PlanError, match="depends on padding"):
        trainer_for(tmp_path, "distilbert spans").check_loss()


@pytest.mark.parametrize("is_stream", [False, True])
def test_check_loss_leaves_no_trace(is_stream, tmp_path):
    class Logging:
        def compute_loss(self, model, inputs, *args, **kwargs):
            self.calls += 1
            self.kept["rows"].append(len(inputs["labels"]))
            self.log({"rows": len(inputs["labels"])})
            return super().compute_loss(model, inputs, *args, **kwargs)

    def trained(checks):
        batching = one_step.BATCHING | ({"sharded": False} if is_stream else {})
        trainer = with_loss(tmp_path, "a mean over tokens", mixins=[Logging], batching=batching)
        trainer.calls, trainer.kept = 0, {"rows": []}
        trainer.model.dropout.p = 0.5
        if checks:
            trainer.check_loss()
            assert trainer.model.dropout.training and not trainer.state.log_history
        return one_step.update_of(trainer).tolist(), trainer.calls, trainer.kept

    assert trained(True) == trained(False)

"""Losses as users write them, each with its right `loss_unit`. It does not import evenbatch.

Each function gets the trainer, the model, a batch and `num_items_in_batch`. It returns the loss or
its terms, and the model's outputs.
"""

import dataclasses
from collections.abc import Callable

import torch
from contract.adapters import families, text
from torch.nn import functional as F

IGNORED = text.IGNORED
LOSSES = {}


@dataclasses.dataclass(frozen=True)
class OwnLoss:
    """One loss, with the model and the data that it is for.

    Attributes:
        model: its name for `families`.
        columns: gives a sample's further entries, from its id and its tokens.
        place: where the user has put it: "compute_loss", "compute_loss_func", "forward",
            "accelerator.backward" or "loss.backward". The last two are in `training_step`.
    """

    compute: Callable
    unit: object
    model: str
    columns: Callable = lambda i, tokens: {}
    place: str = "compute_loss"

    def sample(self, i):
        sample = families.sample_for(self.model, i)
        return sample | self.columns(i, sample["input_ids"])

    def set_up(self, model, is_stock):
        """Return the trainer's mix-ins and its arguments. The stock one needs the terms' sum."""

        def computed(trainer, model, batch, count):
            loss, outputs = self.compute(trainer, model, batch, count)
            return sum(loss.values()) if is_stock and isinstance(loss, dict) else loss, outputs

        if self.place == "compute_loss_func":
            return [], {"compute_loss_func": self.compute}
        if self.place == "forward":
            model.__class__ = _with_forward(type(model), computed)
            return [], {}

        class Own:
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                loss, outputs = computed(self, model, inputs, num_items_in_batch)
                return (loss, outputs) if return_outputs else loss

        class OwnStep(Own):
            def training_step(trainer, model, inputs, num_items_in_batch=None):
                model.train()
                loss, _ = computed(trainer, model, inputs, num_items_in_batch)
                loss = loss / trainer.args.gradient_accumulation_steps
                if self.place == "loss.backward":
                    loss.backward()
                else:
                    trainer.accelerator.backward(loss)
                return loss.detach()

        return [Own if self.place == "compute_loss" else OwnStep], {}


def _with_forward(kind, computed):
    class OwnModel(kind):
        accepts_loss_kwargs = False

        def forward(self, input_ids, attention_mask, labels=None):
            batch = {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
            loss, outputs = computed(None, super().forward, batch, None)
            return {"loss": loss, "logits": outputs.logits}

    return OwnModel


def own(unit, model, **others):
    def register(function):
        LOSSES[function.__name__.replace("_", " ")] = OwnLoss(function, unit, model, **others)
        return function

    return register


def run(model, batch, **options):
    return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], **options)


def by_token(logits, labels, **options):
    return F.cross_entropy(logits.transpose(1, 2), labels, **options)


def by_next_token(logits, labels, **options):
    return by_token(logits[:, :-1], labels[:, 1:], **options)


def pooled(values, batch):
    mask = batch["attention_mask"][..., None]
    return (values * mask).sum(dim=1) / mask.sum(dim=1)


def class_weights_for(labels, classes):
    return 1 + 9.0 * (torch.arange(classes, device=labels.device) % 7 == 1)


def weight_of_labels(classes):
    def count(batch):
        labels = batch["labels"]
        return (class_weights_for(labels, classes)[labels.clamp(min=0)] * (labels >= 0)).sum()

    return count


def all_labelled(i, tokens):
    """The first token has a label too, so labels and shifted labels differ in number."""
    return {"labels": tokens}


@own("labels", "bert tags")
def a_mean_over_tokens(trainer, model, batch, count):
    outputs = run(model, batch)
    return by_token(outputs.logits, batch["labels"]), outputs


@own("shifted_labels", "llama", columns=all_labelled)
def a_mean_over_next_tokens(trainer, model, batch, count):
    outputs = run(model, batch)
    return by_next_token(outputs.logits, batch["labels"], label_smoothing=0.1), outputs


@own("labels", "llama", columns=all_labelled)
def divided_by_the_trainers_count(trainer, model, batch, count):
    """The Trainer counts shifted labels here, and a user may well say "labels"."""
    outputs = run(model, batch)
    loss = by_next_token(outputs.logits, batch["labels"], reduction="sum") / count
    if trainer.args.average_tokens_across_devices:
        loss = loss * trainer.accelerator.num_processes
    return loss, outputs


@own("labels", "bert tags", place="compute_loss_func")
def a_function_that_counts(outputs, labels, num_items_in_batch=None):
    return by_token(outputs.logits, labels, reduction="sum") / num_items_in_batch


@own("samples", "bert classes", place="compute_loss_func")
def a_focal_loss(outputs, labels, num_items_in_batch=None):
    each = F.cross_entropy(outputs.logits, labels, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean()


@own(weight_of_labels(2), "bert classes")
def class_weights(trainer, model, batch, count):
    outputs, labels = run(model, batch), batch["labels"]
    return F.cross_entropy(outputs.logits, labels, weight=class_weights_for(labels, 2)), outputs


@own(weight_of_labels(text.VOCABULARY), "bert tags")
def class_weights_of_tokens(trainer, model, batch, count):
    outputs, labels = run(model, batch), batch["labels"]
    weight = class_weights_for(labels, text.VOCABULARY)
    return by_token(outputs.logits, labels, weight=weight), outputs


@own(
    lambda batch: batch["w"].sum(),
    "bert classes",
    columns=lambda i, _: {"w": 1 + 4.0 * (i % 11 == 0)},
)
def a_rare_weight(trainer, model, batch, count):
    outputs, weights = run(model, batch), batch["w"]
    each = F.cross_entropy(outputs.logits, batch["labels"], reduction="none")
    return (weights * each).sum() / weights.sum(), outputs


@own(
    lambda batch: batch["w"][:, 1:].sum(),
    "llama",
    columns=lambda i, tokens: {"labels": tokens, "w": [t % 3 + i % 2 / 2 + 0.1 for t in tokens]},
)
def a_weight_for_each_token(trainer, model, batch, count):
    outputs, weights = run(model, batch), batch["w"][:, 1:]
    each = by_next_token(outputs.logits, batch["labels"], reduction="none")
    return (each * (weights / weights.sum())).sum(), outputs


@own("samples", "llama")
def a_mean_of_each_samples_mean(trainer, model, batch, count):
    outputs, labels = run(model, batch), batch["labels"]
    each = by_next_token(outputs.logits, labels, reduction="none").sum(dim=1)
    return (each / (labels[:, 1:] != IGNORED).sum(dim=1)).mean(), outputs


@own("sum", "bert tags")
def a_sum(trainer, model, batch, count):
    outputs = run(model, batch)
    return by_token(outputs.logits, batch["labels"], reduction="sum") / 20, outputs


@own("size", "llama")
def a_mean_over_all_tokens(trainer, model, batch, count):
    outputs, mask = run(model, batch), batch["attention_mask"]
    return (outputs.logits.logsumexp(dim=-1).square() * mask).sum() / mask.sum() / 10, outputs


@own({"words": "shifted_labels", "teacher": "samples"}, "llama")
def distillation(trainer, model, batch, count):
    if not hasattr(trainer, "teacher"):
        trainer.teacher = families.model_for("qwen3").to(trainer.args.device).requires_grad_(False)
    outputs = run(model, batch)
    student, teacher = (
        pooled(each.logits, batch) for each in (outputs, run(trainer.teacher, batch))
    )
    scores = (5 * student).log_softmax(dim=-1), (5 * teacher).softmax(dim=-1)
    return {
        "words": by_next_token(outputs.logits, batch["labels"], reduction="sum") / count,
        "teacher": F.kl_div(*scores, reduction="batchmean"),
    }, outputs


@own({"intent": "samples", "slots": "labels"}, "bert tags", columns=lambda i, _: {"intent": i % 5})
def intent_and_slots(trainer, model, batch, count):
    outputs = run(model, batch)
    return {
        "intent": F.cross_entropy(outputs.logits[:, 0], batch["intent"]),
        "slots": by_token(outputs.logits, batch["labels"]),
    }, outputs


@own(
    {"tags": "labels", "score": lambda batch: (batch["score"] >= 0).sum()},
    "bert tags",
    columns=lambda i, _: {"score": i / 10 if i % 4 == 0 else -1.0},
)
def a_term_that_most_batches_lack(trainer, model, batch, count):
    """It divides by zero in those. The stock Trainer's whole step may lack it too."""
    outputs, has_score = run(model, batch), batch["score"] >= 0
    total = ((outputs.logits[:, 0, 0] - batch["score"]).square() * has_score).sum()
    is_stock = not hasattr(trainer, "check_loss")
    return {
        "tags": by_token(outputs.logits, batch["labels"]),
        "score": total / has_score.sum().clamp(min=int(is_stock)) / 20,
    }, outputs


@own(
    {"next": "shifted_labels", "second": lambda batch: (batch["labels"][:, 2:] >= 0).sum()}, "llama"
)
def two_tokens_ahead(trainer, model, batch, count):
    outputs, labels = run(model, batch), batch["labels"]
    return {
        "next": by_next_token(outputs.logits, labels),
        "second": 0.3 * by_token(outputs.logits[:, :-2], labels[:, 2:]),
    }, outputs


@own({"classes": "samples", "size": "size"}, "bert classes")
def a_penalty_on_each_token(trainer, model, batch, count):
    outputs, mask = run(model, batch, output_hidden_states=True), batch["attention_mask"]
    terms = {
        "classes": F.cross_entropy(outputs.logits, batch["labels"]),
        "size": (outputs.hidden_states[-1][..., 0].square() * mask).sum() / mask.sum(),
    }
    return terms, {"logits": outputs.logits}


@own("samples", "bert classes")
def divided_by_the_accumulation(trainer, model, batch, count):
    outputs = run(model, batch)
    loss = F.cross_entropy(outputs.logits, batch["labels"])
    return loss / trainer.args.gradient_accumulation_steps, outputs


@own("labels", "bert tags")
def a_penalty_on_the_weights(trainer, model, batch, count):
    outputs = run(model, batch)
    penalty = trainer.model.classifier.weight.square().sum() / 50
    return by_token(outputs.logits, batch["labels"]) + penalty, outputs


@own(
    lambda batch: batch["targets"].isfinite().sum(),
    "bert classes",
    columns=lambda i, _: {"targets": [i / 9, float("nan") if i % 3 else 1.0]},
)
def missing_targets(trainer, model, batch, count):
    outputs, known = run(model, batch), batch["targets"].isfinite()
    errors = F.huber_loss(outputs.logits, batch["targets"].nan_to_num(), reduction="none")
    return (errors * known).sum() / known.sum(), outputs


@own("labels", "bert tags", place="forward")
def a_models_own_forward(trainer, model, batch, count):
    outputs = run(model, batch)
    return by_token(2 * outputs.logits, batch["labels"]), outputs


@own("shifted_labels", "llama", place="accelerator.backward")
def a_step_of_its_own(trainer, model, batch, count):
    outputs = run(model, batch)
    return by_next_token(outputs.logits, batch["labels"]), outputs


@own("labels", "bert tags", place="loss.backward")
def a_backward_pass_of_its_own(trainer, model, batch, count):
    outputs = run(model, batch)
    return by_token(outputs.logits, batch["labels"]), outputs


@own("shifted_labels", "llama")
def cached_gradients(trainer, model, batch, count):
    """A first backward pass ends at the logits, and the Trainer's goes on from there."""
    outputs = run(model, batch)
    if not torch.is_grad_enabled():
        return by_next_token(outputs.logits, batch["labels"]), outputs
    cut = outputs.logits.detach().requires_grad_()
    (loss := by_next_token(cut, batch["labels"])).backward()
    rest = (outputs.logits * cut.grad).sum()
    return loss.detach() + rest - rest.detach(), outputs


@own("batch", "llama")
def in_batch_negatives(trainer, model, batch, count):
    outputs = run(model, batch)
    scores = outputs.logits[:, 0] @ pooled(outputs.logits, batch).T
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device)), outputs

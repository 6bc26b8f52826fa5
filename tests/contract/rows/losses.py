"""Rows for losses that users have written: each with its unit, and each without."""

import functools
import itertools

from contract.row import Row

# As in `own_losses`, which the environments of other trainers cannot import: each loss's model.
MODELS = {
    "bert tags": "a mean over tokens, a function that counts, class weights of tokens, a sum, "
    "intent and slots, a term that most batches lack, a penalty on the weights, "
    "a models own forward, a backward pass of its own",
    "bert classes": "a focal loss, class weights, a rare weight, a penalty on each token, "
    "divided by the accumulation, missing targets",
    "llama": "a mean over next tokens, divided by the trainers count, a weight for each token, "
    "a mean of each samples mean, a mean over all tokens, distillation, two tokens ahead, "
    "a step of its own, cached gradients, in batch negatives",
}
MODEL_OF = {name: model for model, names in MODELS.items() for name in names.split(", ")}
WITH_TERMS = ("distillation", "intent and slots", "a term that most batches lack")
WAYS = {
    "count": {"mode": "count"},
    "accumulation": {"settings": {"gradient_accumulation_steps": 4}},
    "stream": {"source": "stream"},
    "parts under a count": {"source": "parts", "mode": "count"},
    "fillers": {"settings": {"gradient_accumulation_steps": 13}, "ours": {"max_total": 24}},
}
SPLITS = {"FSDP2": {"fsdp": 2}, "ZeRO 2": {"zero": 2}, "tensor parallelism": {"tp": 2}}


def row(loss, way, twist="own_loss", **options):
    covers = ("compute_loss_func",)
    name = f"{loss}, {way}"
    return Row("trainer", name, twist=twist, model=MODEL_OF[loss], covers=covers, **options)


def ways_for(loss):
    """Return all ways for a loss of several terms, and the first two for any other."""
    return itertools.islice(WAYS.items(), None if loss in WITH_TERMS else 2)


negatives = functools.partial(row, "in batch negatives")

ROWS = [
    *(
        row(loss, way, **options)
        for loss in MODEL_OF
        if loss != "in batch negatives"
        for way, options in ways_for(loss)
    ),
    *(row(loss, "unstated", "unstated_loss", refused="loss_unit") for loss in MODEL_OF),
    *(
        row(loss, name, split=split, mode="count")
        for loss in ("two tokens ahead", "a step of its own")
        for name, split in SPLITS.items()
    ),
    *(
        row(loss, "a second device", on_second_device=True, mode="count")
        for loss in ("class weights", "intent and slots", "a term that most batches lack")
    ),
    row("class weights", "as samples", "class_weights_as_samples", refused="class weights.*lambda"),
    Row("trainer", "a count of all ranks", twist="counted_over_ranks", refused="average_tokens"),
    Row("trainer", "a divisor of all ranks", twist="divided_by_all_ranks", refused="own count"),
    negatives("one count", ranks=1, without=("cap",)),
    negatives("under a cap", "negatives_under_a_cap", refused="batch_size"),
    Row(
        "trainer",
        "a loss that gathers by sample",
        twist="gathered_by_sample",
        refused="batch_size",
    ),
]

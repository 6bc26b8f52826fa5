"""Refuse options that do not go together, each with its reason and a fix.

`Request` runs the same checks on any advice, so that no message suggests what would be refused.
"""

import dataclasses
from typing import Any, NamedTuple

from ...support import PlanError
from ._options import MAX_DRAWS, MAX_STEP_BATCHES, Options, bound_words

CHUNKS_OFF = "Pass chunks=None"
"""A sampler may have taken the chunks from its dataset, so leaving them out is not enough."""

_MEANINGS = {"fill": "filler batches of weight 0", "alone": "one batch each", "skip": "left out"}


class Request(NamedTuple):
    """The options as the user gave them, which any advice must go with.

    Attributes:
        has_parts: groups or sources never share a step.
    """

    options: Options
    has_parts: bool = False

    def advice(self, option: str, *values: str) -> str:
        """Return a text such as "remainder='drop' or 'uneven'", of the values that are allowed."""
        allowed = [value for value in values if self._allows({option: value})]
        words = [f"{v!r} ({_MEANINGS[v]})" if v in _MEANINGS else repr(v) for v in allowed]
        return f"{option}={' or '.join(words)}" if words else ""

    def _allows(self, change: dict[str, Any]) -> bool:
        """Return whether the options would be accepted after this change."""
        options = dataclasses.replace(self.options, **change)
        try:
            refuse_conflicts(options)
            if self.has_parts:
                refuse_uneven_parts(options)
        except PlanError:
            return False
        return True


def refuse_uneven_parts(options: Options) -> None:
    """Refuse remainder="uneven" for an epoch of several parts, where one lacks batches."""
    if options.remainder == "uneven":
        raise PlanError(
            "With groups or one_source_per_batch, remainder='uneven' would put the ranks out "
            "of step in mid-epoch. Pass remainder='fill' or 'drop'."
        )


def refuse_senseless(options: Options) -> None:
    """Raise `PlanError` if the options exceed a limit or contradict each other."""
    if options.step_batches <= MAX_STEP_BATCHES < options.step_batches * (options.rows or 1):
        raise PlanError(f"A step can have at most {MAX_STEP_BATCHES:,} rows in all. Lower rows.")
    if options.step_batches > MAX_STEP_BATCHES:
        raise PlanError(
            f"{options.rank_words()} makes {options.step_batches:,} batches a step, and the limit "
            f"is {MAX_STEP_BATCHES:,}. Pass the number of data-parallel processes as num_replicas."
        )
    if (options.num_samples or 0) > MAX_DRAWS:
        raise PlanError(
            f"num_samples={options.num_samples} is above the limit of {MAX_DRAWS:,}, since an "
            "epoch's draws are held in memory. Lower it and train for more epochs."
        )
    refuse_conflicts(options)
    for name, floor in (options.min_total or {}).items():
        cap = (options.max_total or {}).get(name, floor)
        if floor > cap:
            raise PlanError(
                f"{bound_words('min_total', name, floor)} is above "
                f"{bound_words('max_total', name, cap)}. Lower the floor or raise the cap."
            )


def refuse_conflicts(options: Options) -> None:
    """Raise `PlanError` for the first combination of options that cannot be planned."""
    if options.padded_per:
        _check_padded_per(options)
    if options.batch_overhead is not None and not (options.padded_per and options.cuts_steps):
        raise PlanError(
            "batch_overhead decides into how many batches a step is cut. It needs padded_per and "
            "max_total, with global_batch_size or window=1. Add those, or remove it."
        )
    if options.max_total is None:
        _check_count_without_cap(options)
    elif options.fills_steps:
        _check_steps_filled_to_cap(options)
    elif options.cuts_steps:
        _check_count_under_cap(options)
    elif options.window is not None:
        raise PlanError(
            "window applies only to batch_size and global_batch_size: max_total always packs "
            "over the whole epoch. Remove window."
        )
    if options.shapes:
        _check_shapes(options)
    if options.rows:
        _check_rows(options)
    if options.step_samples:
        _check_fixed_count(options)
    if options.min_samples and options.max_samples and options.min_samples > options.max_samples:
        raise PlanError(
            f"min_samples={options.min_samples} is above max_samples={options.max_samples}. "
            "Lower the floor or raise the cap."
        )
    for option, used in (
        ("pad_to_multiple_of", options.pad_to_multiple_of > 1),
        ("extra_padding", options.extra_padding is not None),
        ("short_batches", options.short_batches),
    ):
        if used and not options.padded:
            raise PlanError(f"{option} needs padded=True. Set that, or remove it.")
    if options.short_batches and (options.max_total or options.window):
        raise PlanError(
            "short_batches sorts whole pools of files into batches of a fixed count, so it does "
            f"not go with {'max_total' if options.max_total else 'window'}. Remove one of them."
        )


def _check_count_without_cap(options: Options) -> None:
    """Refuse the options that need `max_total`, where that is not given."""
    mode = "batch_size" if options.batch_size else "global_batch_size"
    for option, used in (
        ("min_total", options.min_total),
        ("max_samples", options.max_samples),
        ("oversize", options.oversize != "error"),
    ):
        if used:
            raise PlanError(
                f"{option} applies only beside max_total, not with {mode}. "
                f"Remove {option}, or use max_total with max_samples."
            )


def _check_fixed_count(options: Options) -> None:
    """Refuse a count that cannot give every batch its fewest samples."""
    least = options.least_samples
    if options.batch_size and options.batch_size < least:
        raise PlanError(f"min_samples={least} is above batch_size={options.batch_size}. Lower it.")
    if options.step_samples < options.step_batches * least:
        each = f"min_samples={least}" if least > 1 else "a sample"
        raise PlanError(
            f"global_batch_size={options.global_batch_size} cannot give {each} to each of "
            f"a step's {options.step_batches} batches ({options.rank_words()}). "
            f"Raise it to {options.step_batches * least} or more."
        )


def _check_count_under_cap(options: Options) -> None:
    """Refuse what does not go with `global_batch_size` and `max_total` together."""
    _refuse_first(
        "global_batch_size and max_total together",
        (
            options.accumulation_steps > 1,
            "the cap decides how many batches each step takes. Leave accumulation_steps at 1, and "
            "step where info.ends_step or batches_per_step says so",
        ),
        (
            options.min_total,
            "a step's samples are drawn whatever their sizes, so no floor on a total can be kept. "
            "Remove min_total",
        ),
        (
            options.in_memory,
            "steps differ in their number of batches, so a loader worker cannot keep to its own "
            f"files. {CHUNKS_OFF}, or give only one of the two",
        ),
        (
            options.remainder == "uneven",
            "remainder='uneven' would put the ranks out of step in mid-epoch. Pass "
            "remainder='fill'; for evaluation, max_total alone is enough",
        ),
    )


def _check_padded_per(options: Options) -> None:
    """Refuse what does not go with `padded_per`."""
    _refuse_first(
        "padded_per",
        (
            options.batch_size,
            "batches of one count differ widely in their entries. Give global_batch_size "
            "(batch_size × ranks) in its place",
        ),
        (options.shapes, "a batch's entries vary, so it has no fixed shape. Remove shapes"),
        (options.rows, "samples are padded, and do not lie end to end. Remove rows"),
        (options.in_memory, f"a batch takes its samples from all files. {CHUNKS_OFF}"),
        (
            options.min_total and not options.fills_steps,
            "a floor needs steps that are filled at random. Pass window=1 beside max_total alone, "
            "or remove min_total",
        ),
    )


def _check_steps_filled_to_cap(options: Options) -> None:
    """Refuse what does not go with steps that are filled up to the cap on `padded_per`."""
    name = options.padded_per
    _refuse_first(
        "padded_per, max_total and window",
        (options.window != 1, "each step is regrouped alone. Pass window=1, or remove window"),
        (
            name not in (options.max_total or {}),
            f"the cap on {name!r} decides how much a step holds. Cap that too, or remove window",
        ),
        (
            set(options.min_total or ()) - {name},
            f"only {name!r} can have a floor. Pass min_total={{{name!r}: ...}}",
        ),
        (
            options.accumulation_steps > 1,
            "each step takes as many batches as it needs. Leave accumulation_steps at 1, and step "
            "where info.ends_step or batches_per_step says so",
        ),
        (
            options.remainder == "uneven",
            "remainder='uneven' would put the ranks out of step in mid-epoch. Pass "
            "remainder='fill', or remove window",
        ),
        (options.extra_padding, "steps are random already. Remove extra_padding"),
    )


def _check_shapes(options: Options) -> None:
    """Refuse what does not go with `shapes`."""
    _refuse_first(
        "shapes",
        (
            options.has_lone_samples,
            "a sample above the cap fits no shape. Raise max_total, or pass oversize='skip'",
        ),
    )
    if not options.padded:
        _refuse_first(
            "shapes and no padded=True",
            (options.shapes != 1, "all batches share one budget. Pass shapes=1, or padded=True"),
            (
                not options.max_total,
                "a fixed count has no bound on its total. Give max_total: about the batch size × "
                "the mean size",
            ),
        )
        return
    _refuse_first(
        "shapes and padded",
        (
            options.cuts_steps,
            "a step holds one width, which the steps of global_batch_size under a cap do not. "
            "Remove max_total or global_batch_size",
        ),
        (options.in_memory, f"a width takes its samples from all files. {CHUNKS_OFF}"),
        (options.window, "a width takes its samples from the whole epoch. Remove window"),
        (options.min_total, "a batch's total is that of its shape. Remove min_total"),
        (options.extra_padding, "the samples of a width mix freely. Remove extra_padding"),
        (
            options.remainder == "uneven",
            "remainder='uneven' would put the ranks out of step in mid-epoch. Pass "
            "remainder='fill' or 'drop'",
        ),
    )


def _check_rows(options: Options) -> None:
    """Refuse what does not go with `rows`."""
    rows = options.rows or 1
    _refuse_first(
        "rows",
        (
            options.step_samples or options.padded,
            "samples lie end to end in rows of a capped length. Give max_total alone, with no "
            "fixed count and no padded",
        ),
        (options.in_memory, f"a loader worker cannot keep to its own files. {CHUNKS_OFF}"),
        (
            options.has_lone_samples,
            "a sample above the cap fits no row. Raise max_total, or pass oversize='skip'",
        ),
        (
            options.max_samples and options.max_samples < rows * options.least_samples,
            f"each of the {rows} rows needs its samples. Raise max_samples to "
            f"{rows * options.least_samples} or more",
        ),
    )


def _refuse_first(setting: str, *cases: tuple[object, str]) -> None:
    """Raise `PlanError` for the first case, a pair of a condition and a reason, that applies."""
    for applies, reason in cases:
        if applies:
            raise PlanError(f"With {setting}, {reason}.")

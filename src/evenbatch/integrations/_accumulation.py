"""Hold a framework's own gradient accumulation against the steps that were planned."""

import warnings

from ..serving import Source
from ..support import PlanError

CAP_DECIDES = "With a fixed count under a cap, the cap decides how many batches a step takes."


def refuse_accumulation(setting: str, batches: int) -> None:
    """Raise `PlanError` if a framework's `setting` would add up batches of steps that are cut."""
    if batches != 1:
        raise PlanError(f"{CAP_DECIDES} Leave {setting} at 1.")


def warn_of_other_steps(source: Source, setting: str, batches: int) -> None:
    """Warn if the loss weights are for other steps than the framework takes.

    Weights over the epoch are right however the batches are added up.
    """
    planned = source.options.accumulation_steps
    if source.over == "step" and planned != batches:
        warnings.warn(
            f"{setting} is {batches}, but the loss weights are for steps of {planned}, so samples "
            f"do not count equally. Plan with accumulation_steps={batches}.",
            stacklevel=2,
        )

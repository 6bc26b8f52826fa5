"""Check a framework's own gradient accumulation against the steps that were planned.

In both functions, `setting` is the framework's name for it, and `batches` is its value.

A *source* is what a `WeightedLoader` draws its batches from: a plan or a stream. Its `over` says
whether the loss weights make samples count equally over each step or over the epoch.
"""

from ..serving import Source
from ..support import PlanError

CAP_DECIDES = "With a fixed count under a cap, the cap decides how many batches a step takes."


def refuse_accumulation(setting: str, batches: int) -> None:
    """Raise `PlanError` if the framework accumulates at all.

    This is for plans that cut each step into as many batches as the cap needs.
    """
    if batches != 1:
        raise PlanError(f"{CAP_DECIDES} Leave {setting} at 1.")


def refuse_other_steps(source: Source, setting: str, batches: int) -> None:
    """Raise `PlanError` if the loss weights are for other steps than the framework takes.

    Weights over the epoch are right however the batches are added up.
    """
    planned = source.options.accumulation_steps
    if source.over == "step" and planned != batches:
        # A stream, whose steps are not known beforehand, has no weights over the epoch.
        over_epoch = ", or take the weights with over='epoch'" if source.steps is not None else ""
        raise PlanError(
            f"{setting} is {batches}, but the loss weights are for steps of {planned}, so samples "
            f"would not count equally. Plan with accumulation_steps={batches}{over_epoch}."
        )

"""Have Lightning take a `Step` as one batch, and run `training_step` on each batch in it.

Lightning can only accumulate a fixed number of batches. This way all that it counts, from
schedulers to `val_check_interval`, is in steps.
"""

import functools
from typing import Any

from ...serving import Step
from ...support import PlanError
from .._accumulation import CAP_DECIDES, refuse_accumulation
from .._patching import wrapped
from ._counters import training_loaders
from ._strategies import holding_back


def enable(trainer: Any) -> None:
    """Wrap both of the trainer's optimisation loops, unless that was done before."""
    refuse_accumulation("accumulate_grad_batches", trainer.accumulate_grad_batches)
    if len(training_loaders(trainer)) > 1:
        raise PlanError(f"{CAP_DECIDES} Train on this loader alone.")
    if not is_enabled(trainer):
        loop = trainer.fit_loop.epoch_loop
        wrapped(loop.automatic_optimization, "_make_closure", functools.partial(_closure, trainer))
        wrapped(loop.manual_optimization, "run", _run_each)


def is_enabled(trainer: Any) -> bool:
    return "_make_closure" in vars(trainer.fit_loop.epoch_loop.automatic_optimization)


def _for_each_batch(arguments: Any) -> list[Any]:
    """Return the arguments of `training_step`, for each batch of the step that they hold."""
    if not isinstance(arguments["batch"], Step):
        return [arguments]
    return [{**arguments, "batch": pair} for pair in arguments["batch"]]


def _closure(trainer: Any, make_closure: Any, arguments: Any, *others: Any) -> Any:
    """Return one closure for the optimiser, which runs forward and backward for all batches."""
    closures = [make_closure(each, *others) for each in _for_each_batch(arguments)]
    for later in closures[1:]:
        later._zero_grad_fn = None
    step = Step(closure.closure for closure in closures)
    hold_back = functools.partial(holding_back, trainer.strategy)

    def run_all(*args: Any, **options: Any) -> Any:
        *earlier, result = [run(*args, **options) for run in step.in_turn(hold_back)]
        if result.loss is not None:
            result.loss = sum((part.loss for part in earlier if part.loss is not None), result.loss)
        return result

    closures[-1].closure = run_all
    return closures[-1]


def _run_each(run: Any, arguments: Any) -> Any:
    """Run each batch under manual optimisation, where `training_step` ends the step itself."""
    return [run(each) for each in _for_each_batch(arguments)][-1]

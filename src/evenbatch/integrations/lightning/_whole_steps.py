"""Have Lightning take a `Step` as one batch, and run `training_step` on each batch in it.

Under a fixed count and a cap, steps differ in their number of batches, and Lightning can only
accumulate a fixed number. This way all that it counts, from schedulers to `val_check_interval`, is
in steps. In this file, `arguments` are those of `training_step`, by name.

A `Step` is a list of the batches of one optimiser step, each paired with its `BatchInfo`. An
argument of type `Stock` is the original function that one of ours has wrapped.
"""

import collections
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ...serving import BatchInfo, Step, in_steps
from ...support import PlanError
from .._accumulation import CAP_DECIDES, refuse_accumulation
from .._patching import Stock, wrapped
from ._counters import only_updates_statistics, training_loaders
from ._step_logs import StepLogs
from ._strategies import holding_back, infos_in

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# The attribute of a Trainer that queues the `BatchInfo`s of each step that is fetched and not run.
_INFOS = "_evenbatch_infos"


def whole_steps(trainer: "Trainer", pairs: Iterator[tuple[Any, BatchInfo]]) -> Iterator[Step]:
    """Yield a pass as steps, and let the trainer take each as one batch."""
    _enable(trainer)
    # A subclass of the loader, such as NequIP's, may hand on the batches without their infos.
    infos: collections.deque[list[BatchInfo]] = collections.deque()
    vars(trainer)[_INFOS] = infos
    for step in in_steps(pairs):
        infos.append([info for _, info in step])
        yield step


def _enable(trainer: "Trainer") -> None:
    """Wrap both of the trainer's optimisation loops, unless that was done before.

    First refuse what cannot go with whole steps: Lightning's own accumulation, and a second loader.
    """
    if not only_updates_statistics(trainer):
        refuse_accumulation("accumulate_grad_batches", trainer.accumulate_grad_batches)
    if len(training_loaders(trainer)) > 1:
        raise PlanError(f"{CAP_DECIDES} Train on this loader alone.")
    if not is_enabled(trainer):
        loop = trainer.fit_loop.epoch_loop
        # The private `_AutomaticOptimization._make_closure` builds what `optimizer.step` calls:
        # `training_step`, `zero_grad` and `backward` for one batch. No public hook can run several
        # of those within one step of the optimiser.
        wrapped(loop.automatic_optimization, "_make_closure", functools.partial(_closure, trainer))
        # `_ManualOptimization.run` calls `training_step` once.
        wrapped(loop.manual_optimization, "run", functools.partial(_run_each, trainer))


def is_enabled(trainer: "Trainer") -> bool:
    """Return whether this trainer has been made to take whole steps."""
    return "_make_closure" in vars(trainer.fit_loop.epoch_loop.automatic_optimization)


def _for_each_batch(arguments: Any) -> list[Any]:
    """Return the arguments of `training_step`, for each batch of the step that they hold."""
    return [{**arguments, "batch": pair} for pair in arguments["batch"]]


def _closure(trainer: "Trainer", make_closure: Stock, arguments: Any, *others: Any) -> Any:
    """Return one closure for the optimiser, which runs forward and backward for all batches.

    Lightning makes a closure for each batch, and the last one is changed to run them all. An item
    that is no `Step` gets Lightning's own closure.
    """
    if not isinstance(arguments["batch"], Step):
        return make_closure(arguments, *others)
    closures = [make_closure(each, *others) for each in _for_each_batch(arguments)]
    for later in closures[1:]:
        later._zero_grad_fn = None  # or each `Closure` would clear the gradients of those before
    # Here a `Step` holds functions, so that `in_turn` reduces the gradients only in the last.
    step = Step(closure.closure for closure in closures)
    infos = vars(trainer)[_INFOS].popleft()
    hold_back = functools.partial(holding_back, trainer.strategy)

    def run_all(*args: Any, **options: Any) -> Any:
        """Run every batch, and return the last one's result with the sum of all losses."""
        logs = _logs_of(trainer, arguments, infos)
        results = []
        with logs.collecting():
            for run in step.in_turn(hold_back):
                results.append(run(*args, **options))
                logs.end_batch(results[-1].loss)
        *earlier, result = results
        if result.loss is not None:
            result.loss = sum((part.loss for part in earlier if part.loss is not None), result.loss)
        return result

    # Calling a `Closure` runs its method `closure`, and keeps the result for Lightning's hooks.
    closures[-1].closure = run_all
    return closures[-1]


def _run_each(trainer: "Trainer", run: Stock, arguments: Any) -> Any:
    """Run each batch under manual optimisation, where `training_step` ends the step itself."""
    if not isinstance(arguments["batch"], Step):
        return run(arguments)
    logs = _logs_of(trainer, arguments, vars(trainer)[_INFOS].popleft())
    with logs.collecting():
        for each in _for_each_batch(arguments):
            outputs = run(each)
            logs.end_batch(outputs.get("loss"))
    return outputs


def _logs_of(trainer: "Trainer", arguments: Any, infos: list[BatchInfo]) -> StepLogs:
    """Return what collects the logs of the step that `arguments` hold."""
    # The first batch shows whether the loader hands on the infos, which hold the loss weights.
    has_weights = any(infos_in(arguments["batch"][0]))
    return StepLogs(trainer.lightning_module, infos, has_weights)

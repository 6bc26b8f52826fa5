"""Have Lightning take a `Step` as one batch, and run `training_step` on each batch in it.

Lightning can only accumulate a fixed number of batches. This way all that it counts, from
schedulers to `val_check_interval`, is in steps.
"""

import collections
import functools
from collections.abc import Iterator
from typing import Any

from ...serving import BatchInfo, Step, in_steps
from ...support import PlanError
from .._accumulation import CAP_DECIDES, refuse_accumulation
from .._patching import wrapped
from ._counters import only_updates_statistics, training_loaders
from ._step_logs import StepLogs
from ._strategies import holding_back, infos_in

_INFOS = "_evenbatch_infos"  # the attribute of a Trainer that has those of the steps it has fetched


def whole_steps(trainer: Any, pairs: Iterator[tuple[Any, BatchInfo]]) -> Iterator[Step]:
    """Yield a pass as steps, and let the trainer take each as one batch."""
    _enable(trainer)
    # A subclass of the loader, such as NequIP's, may hand on the batches without these.
    infos: collections.deque[list[BatchInfo]] = collections.deque()
    vars(trainer)[_INFOS] = infos
    for step in in_steps(pairs):
        infos.append([info for _, info in step])
        yield step


def _enable(trainer: Any) -> None:
    """Wrap both of the trainer's optimisation loops, unless that was done before."""
    if not only_updates_statistics(trainer):
        refuse_accumulation("accumulate_grad_batches", trainer.accumulate_grad_batches)
    if len(training_loaders(trainer)) > 1:
        raise PlanError(f"{CAP_DECIDES} Train on this loader alone.")
    if not is_enabled(trainer):
        loop = trainer.fit_loop.epoch_loop
        wrapped(loop.automatic_optimization, "_make_closure", functools.partial(_closure, trainer))
        wrapped(loop.manual_optimization, "run", functools.partial(_run_each, trainer))


def is_enabled(trainer: Any) -> bool:
    return "_make_closure" in vars(trainer.fit_loop.epoch_loop.automatic_optimization)


def _for_each_batch(arguments: Any) -> list[Any]:
    """Return the arguments of `training_step`, for each batch of the step that they hold."""
    return [{**arguments, "batch": pair} for pair in arguments["batch"]]


def _closure(trainer: Any, make_closure: Any, arguments: Any, *others: Any) -> Any:
    """Return one closure for the optimiser, which runs forward and backward for all batches."""
    if not isinstance(arguments["batch"], Step):
        return make_closure(arguments, *others)
    closures = [make_closure(each, *others) for each in _for_each_batch(arguments)]
    for later in closures[1:]:
        later._zero_grad_fn = None
    step, infos = Step(closure.closure for closure in closures), vars(trainer)[_INFOS].popleft()
    hold_back = functools.partial(holding_back, trainer.strategy)

    def run_all(*args: Any, **options: Any) -> Any:
        logs, results = _logs_of(trainer, arguments, infos), []
        with logs.collecting():
            for run in step.in_turn(hold_back):
                results.append(run(*args, **options))
                logs.end_batch(results[-1].loss)
        *earlier, result = results
        if result.loss is not None:
            result.loss = sum((part.loss for part in earlier if part.loss is not None), result.loss)
        return result

    closures[-1].closure = run_all
    return closures[-1]


def _run_each(trainer: Any, run: Any, arguments: Any) -> Any:
    """Run each batch under manual optimisation, where `training_step` ends the step itself."""
    if not isinstance(arguments["batch"], Step):
        return run(arguments)
    logs = _logs_of(trainer, arguments, vars(trainer)[_INFOS].popleft())
    with logs.collecting():
        for each in _for_each_batch(arguments):
            outputs = run(each)
            logs.end_batch(outputs.get("loss"))
    return outputs


def _logs_of(trainer: Any, arguments: Any, infos: list[BatchInfo]) -> StepLogs:
    has_weights = any(infos_in(arguments["batch"][0]))
    return StepLogs(trainer.lightning_module, infos, has_weights)

"""Keep a learning-rate schedule at the same share of the run, when a restart changes the steps.

Under a lower cap an epoch has more steps. A scheduler that went on by one with each of them would
run out early; one that was made anew for the longer run would be thrown back, even into its
warm-up. So a scheduler is either moved to the run's share, or paced to stay with it.

To pace a scheduler is to let it take more or less than one of its steps for each step of the run.
"""

import contextlib
import math
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ._patching import Stock, wrapped

_ROUNDING = 1e-6  # a position this little below a whole step counts as that step


def counts_steps(scheduler: Any) -> bool:
    """Return whether this is one of torch's schedulers that go by a count, and not by a loss."""
    return isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)


def move_to(scheduler: LambdaLR, step: float) -> None:
    """Put a scheduler at this step of its function, and give the optimiser that step's rates."""
    # torch's `last_epoch` counts steps, and `step` below adds 1 to it.
    scheduler.last_epoch = step - 1  # type: ignore[assignment]
    # torch would warn that the optimiser has not stepped yet.
    scheduler._step_count = max(scheduler._step_count, 2)
    type(scheduler).step(scheduler)  # the class's, since `paced` may have wrapped the instance's


def was_made_anew(scheduler: Any) -> bool:
    """Return whether a loaded scheduler follows another function than the one that was saved.

    A checkpoint holds all of torch's other schedulers whole, but not a `LambdaLR`'s function. So
    this asks whether today's function gives the saved rates at the saved step.
    """
    if not isinstance(scheduler, LambdaLR):
        return False
    rates = zip(scheduler.base_lrs, scheduler.lr_lambdas, scheduler.get_last_lr(), strict=True)
    return not all(
        math.isclose(base * factor(scheduler.last_epoch), saved) for base, factor, saved in rates
    )


def paced(
    scheduler: Any, position: float, rate: float, is_smooth: bool = False
) -> contextlib.ExitStack:
    """Let each `scheduler.step()` take `rate` steps of the schedule, until the result is closed.

    The scheduler is first advanced to `position`. One that cannot take fractions of a step stays
    at the last whole one.

    Args:
        position: the step of the schedule at which the run stands now.
        is_smooth: it is a `LambdaLR` whose function takes fractions of a step too.
    """
    calls = 0

    def catch_up(take_step: Stock) -> None:
        """Advance the scheduler to where the run stands after `calls` steps."""
        target = position + calls * rate
        if is_smooth:
            move_to(scheduler, target)
            return
        for _ in range(math.floor(target + _ROUNDING) - _steps_taken(scheduler)):
            take_step()

    def step(take_step: Stock) -> None:
        nonlocal calls
        calls += 1
        catch_up(take_step)

    def state_dict(stock: Stock) -> dict[str, Any]:
        # torch saves all of a scheduler's attributes, which would include these two wrappers.
        return {key: value for key, value in stock().items() if key not in ("step", "state_dict")}

    catch_up(scheduler.step)
    undo = wrapped(scheduler, "step", step)
    undo.enter_context(wrapped(scheduler, "state_dict", state_dict))
    return undo


def _steps_taken(scheduler: Any) -> int:
    """Return how many steps one of torch's or DeepSpeed's schedulers has taken."""
    if hasattr(scheduler, "last_batch_iteration"):  # DeepSpeed's schedulers count from -1
        return int(scheduler.last_batch_iteration) + 1
    return int(scheduler.last_epoch)

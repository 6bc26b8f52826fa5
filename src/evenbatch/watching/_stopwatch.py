"""Time a model's own work: from the start of its forward pass to its last gradient.

DDP waits for other ranks before the inner module's forward pass, and in a callback that autograd
runs after the backward pass. A hook on a parameter queues our callback ahead of that one. Such a
hook does not run for `autograd.grad`, so forces that a model differentiates end nothing.

Hooks on all parameters would be slow. So the first batch is a **probe** with all hooks, and only
the hook on the parameter that got the last gradient stays. The `Recorder` collects the results.

- A **pass** is one forward and backward pass.
- A **mark** is a point in time on the model's device, and a **span** is a start and an end.
- A **collective** is a communication among ranks, such as an all-reduce, in which they may wait.
- A pass is **blurred** if ranks communicate inside it, so that its time includes waiting.
"""

import contextlib
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

from ..support import is_started, replaced
from ._clock import Clock, Mark, Span

_MOST_PASSES = 4096  # between two fetches. A loop that makes more has left the loader behind.
_SHARDED = {"FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine"}
# A module keeps its hooks in these dicts. `always_called` marks those that run after an error too.
_HOOK_DICTS = ("_forward_pre_hooks", "_forward_hooks", "_forward_hooks_always_called")
# Autograd calls a function that is given to this once the running backward pass has ended.
_at_end_of_backward = torch.autograd.Variable._execution_engine.queue_callback
# The first is public from torch 2.3 on.
_is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


class Work(NamedTuple):
    """One forward and backward pass.

    Attributes:
        spans: the times in which the rank worked by itself.
        step: the optimiser's steps before it, and how often DDP has averaged gradients since the
            last of those. The passes of one accumulated step have the same pair.
        is_blurred: the ranks communicated inside the pass, so the spans hold waiting too.
    """

    spans: list[Span]
    step: tuple[int, int]
    is_blurred: bool


def is_sharded(model: torch.nn.Module) -> bool:
    """Return whether the ranks hold parts of the model, and so wait for each other all the time."""
    kinds = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
    return bool(kinds & _SHARDED) or any(
        type(parameter).__name__ == "DTensor" or hasattr(parameter, "ds_id")  # the second: ZeRO-3
        for parameter in model.parameters()
    )


class Stopwatch:
    """Hooks into a model, and lists its passes in `done`.

    Args:
        on_error: is called with an error that the forward pass raises.
    """

    def __init__(
        self, model: torch.nn.Module, clock: Clock, on_error: Callable[[BaseException], None]
    ) -> None:
        self.done: list[Work] = []
        self._updates = self._averagings = 0  # the two parts of `Work.step`
        self._clock, self._on_error = clock, on_error
        self._module, self._ddp = _unwrapped(model)
        self._count_collectives = _counter_of_collectives()
        self._gradient_hooks: dict[int, Any] = {}  # by the parameter's position
        self._is_probing = False
        self._watches_loss = False  # the loss has been seen to communicate with other ranks
        self._spans: list[Span] = []  # of the pass under way, before the one that is open
        self._last_parameter = 0  # the position of the one that got the latest gradient
        self._needed: set[int] = set()  # parameters that got a probe's last gradient
        self._has_lazy_parameters = False
        self._wrappers: set[int] = set()  # ids of the DDP wrappers in the probe's pass
        self._other_ddp_check: contextlib.ExitStack | None = None
        self.restart(None)

    def attach(self) -> contextlib.ExitStack:
        """Hook into the model and all optimisers. Closing the result removes the hooks."""
        self.done = []
        self._updates = self._averagings = 0
        with contextlib.ExitStack() as undo:
            undo.callback(self._remove_gradient_hooks)
            undo.callback(self._end_ddp_check)
            undo.callback(register_optimizer_step_post_hook(self._on_optimiser_step).remove)
            self.probe()
            if not isinstance(self._module, torch.jit.ScriptModule):  # which takes no hooks
                self._hook_forward(undo)
            return undo.pop_all()

    def _hook_forward(self, undo: contextlib.ExitStack) -> None:
        """Add the hooks before and after the module's forward pass, until `undo` is closed."""
        # `register_forward_hook` would choose a new key in each epoch, and torch.compile would
        # compile the model again for it.
        # So write into the three dicts directly, under a key that stays the same.
        is_called_after_errors = True
        entries = self._on_input, self._on_output, is_called_after_errors
        for name, entry in zip(_HOOK_DICTS, entries, strict=True):
            getattr(self._module, name)[id(self)] = entry
            undo.callback(getattr(self._module, name).pop, id(self), None)
        # A copy or a pickle of the module must not take our hooks along.
        without_hooks = functools.partial(self._without_hooks, self._module.__getstate__)
        undo.enter_context(replaced(self._module, __getstate__=without_hooks))

    def _without_hooks(self, get_state: Callable[[], Any]) -> Any:
        """Return the module's state for a pickle or a copy, less this stopwatch's hooks."""
        state = {name: value for name, value in get_state().items() if name != "__getstate__"}
        for name in state.keys() & set(_HOOK_DICTS):
            state[name] = OrderedDict(pair for pair in state[name].items() if pair[0] != id(self))
        return state

    def probe(self) -> None:
        """Hook every trained parameter, to see in the next batch which gets its gradient last."""
        self._is_probing, self._has_lazy_parameters = True, False
        # In a distributed job, also find out whether several DDP wrappers take part in a pass.
        if is_started() and self._other_ddp_check is None:
            self._other_ddp_check = self._noting_other_ddp()
        for number, parameter in enumerate(self._module.parameters()):
            # A lazy parameter takes a hook only once it has a shape.
            if isinstance(parameter, torch.nn.UninitializedParameter):
                self._has_lazy_parameters = True
            elif parameter.requires_grad and number not in self._gradient_hooks:
                hook = functools.partial(self._on_gradient, number)
                self._gradient_hooks[number] = parameter.register_post_accumulate_grad_hook(hook)

    def _noting_other_ddp(self) -> contextlib.ExitStack:
        """Note each DDP wrapper that runs with gradients, until the result is closed.

        With several, all but the last wait for the other ranks before our last gradient comes, so
        the time is blurred.
        """
        ddp_forward: Any = DistributedDataParallel.forward

        def forward(wrapper: Any, *arguments: Any, **options: Any) -> Any:
            if torch.is_grad_enabled():
                self._wrappers.add(id(wrapper))
            return ddp_forward(wrapper, *arguments, **options)

        self._wrappers.clear()
        return replaced(DistributedDataParallel, forward=forward)

    def _end_ddp_check(self) -> None:
        """Stop noting DDP wrappers, and give DDP its own `forward` back."""
        if self._other_ddp_check is not None:
            self._other_ddp_check.close()
            self._other_ddp_check = None

    def settle(self) -> None:
        """End a probe after a pass, keeping only the hooks that tell when a backward pass runs.

        Those are on the parameters that got the last gradient, in this probe or an earlier one.
        """
        if self._is_probing:
            self._is_probing = False
            self._needed.add(self._last_parameter)
            self._remove_gradient_hooks(but=self._needed)

    def _remove_gradient_hooks(self, but: Iterable[int] = ()) -> None:
        """Remove the parameters' hooks, except those at the positions in `but`."""
        for number in self._gradient_hooks.keys() - but:
            self._gradient_hooks.pop(number).remove()

    def restart(self, now: Mark) -> None:
        """Begin a pass. It counts from `now`, unless the start of its forward pass is seen."""
        self._start = now
        self._spans = []
        self._has_input = False  # the forward pass has begun
        self._is_queued = False  # autograd will call `_on_last_gradient`
        self._is_blurred = False
        self._output: Mark = None  # when the forward pass ended, until the backward pass begins
        self._collectives = 0  # that had been started by the last mark

    def _on_input(self, module: Any, _: Any) -> None:
        """Start the time, at the first forward pass since `restart`. This is a forward pre-hook."""
        # Under torch.compile a hook must do nothing, or it would break the graph.
        if _is_compiling() or self._has_input or module is not self._module:
            return
        # If we were given the module inside DDP, DDP names itself here during its `forward`.
        self._ddp = self._ddp or getattr(DistributedDataParallel, "_active_ddp_module", None)
        self._has_input = True
        self._collectives = self._count_collectives()
        self._start = self._clock.mark()

    def _on_output(self, module: Any, _: Any, output: Any) -> None:
        """Note an error or any communication in the forward pass. This is a forward hook.

        It also hooks the outputs' gradients where needed, for `_on_backward` to check the loss.
        """
        if _is_compiling() or not self._has_input or module is not self._module:
            return
        # torch calls this hook after an error too, with no output.
        if output is None and (error := sys.exc_info()[1]):
            self._on_error(error)
        if self._has_lazy_parameters:  # the forward pass has given them shapes, so hook them now
            self.probe()
        collectives = self._count_collectives()
        self._is_blurred |= collectives != self._collectives
        self._collectives = collectives
        # Hooking the outputs takes time. After a probe, go on only if the loss communicated.
        if self._is_probing or self._watches_loss:
            self._output = self._clock.mark()
            for tensor in tree_leaves(output):
                if node := getattr(tensor, "grad_fn", None):
                    node.register_prehook(self._on_backward)

    def _on_backward(self, _: Any) -> None:
        """Leave the loss's time out of the pass, if the loss has communicated with other ranks.

        A loss does so to count all ranks' atoms, say, and then waits for them. Autograd calls this
        when the backward pass reaches an output of the model.
        """
        if self._output is not None and self._count_collectives() != self._collectives:
            self._watches_loss = True
            # End the span at the model's output, and begin another now.
            self._spans.append((self._start, self._output))
            self._start = self._clock.mark()
            self._output = None

    def _on_gradient(self, number: int, _: Any) -> None:
        """Note that parameter `number` has its gradient, and ask for a call when all have."""
        self._last_parameter = number
        self._output = None
        if not self._is_queued and self._start is not None:
            self._is_queued = True
            _at_end_of_backward(self._on_last_gradient)

    def _on_last_gradient(self) -> None:
        """Stop the time and add the pass to `done`, just before DDP waits for other ranks."""
        spans = [*self._spans, (self._start, self._clock.mark())]
        self._end_ddp_check()
        self._is_blurred |= len(self._wrappers) > 1
        if len(self.done) < _MOST_PASSES:
            self.done.append(Work(spans, (self._updates, self._averagings), self._is_blurred))
        # DDP sets this after a forward pass whose gradients it will average.
        if self._ddp is not None and self._ddp.require_forward_param_sync:
            self._averagings += 1
        # What a callback queues runs last of all, so after DDP has waited.
        _at_end_of_backward(lambda: self.restart(self._clock.mark()))

    def _on_optimiser_step(self, *_: Any) -> None:
        """Count an optimiser's step. All ranks count alike, even one whose pass was not seen."""
        if not _is_compiling():
            self._updates += 1
            self._averagings = 0


def _unwrapped(model: Any) -> tuple[Any, Any]:
    """Return the module inside DDP, and DDP itself or None."""
    uncompiled = getattr(model, "_orig_mod", model)  # where `torch.compile` keeps its module
    if isinstance(uncompiled, DistributedDataParallel):
        return uncompiled.module, uncompiled
    return model, None


def _counter_of_collectives() -> Callable[[], int]:
    """Return a function that says how many collectives the default group has started."""
    if is_started():
        group: Any = torch.distributed.group.WORLD
        with contextlib.suppress(RuntimeError):  # only NCCL and gloo count them
            group._get_sequence_number_for_group()
            counter: Callable[[], int] = group._get_sequence_number_for_group
            return counter
    return lambda: 0

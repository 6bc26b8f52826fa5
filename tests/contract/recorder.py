"""Note what reaches the real model, its loss and its optimiser. It knows nothing of our loaders."""

import contextlib
import functools
import itertools
import json
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim import optimizer as optimisers

_pauses, _installed = [], []


@contextlib.contextmanager
def paused():
    """For what an adapter runs before the command, such as training a model to start from."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


def follow_deepspeed(deepspeed):
    """Note the engine's steps in place of the optimiser's, which ZeRO calls on parts of parts."""
    recorder, parameters = _installed[0], []

    def initialize(stock, *arguments, optimizer=None, **options):
        parameters[:] = _parameters_of(optimizer) if optimizer else parameters
        return stock(*arguments, optimizer=optimizer, **options)

    def weights():
        return _flat(map(_joined, parameters))

    def step(stock, *arguments, **options):
        recorder.before_step(weights)
        with paused():
            stock(*arguments, **options)
        recorder.after_step(weights)

    _wrap(deepspeed, "initialize", initialize)
    _wrap(deepspeed.DeepSpeedEngine, "_take_model_step", step)


def _joined(parameter):
    """Gather ZeRO 3's parts by hand: DeepSpeed 0.19 refuses to between backward pass and step."""
    if not hasattr(parameter, "ds_tensor"):
        return parameter
    parts = [torch.empty_like(parameter.ds_tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, parameter.ds_tensor)
    return torch.cat(parts)[: parameter.ds_numel]


class Recorder:
    """Appends one line of JSON to a file for each event, so that a kill loses none."""

    def __init__(self, adapter, path, kill_after):
        self._adapter, self._path, self._kill_after = adapter, Path(path), kill_after
        self._file = self._path.open("a", buffering=1)
        self._numbers = itertools.count()
        self._in_model = self._in_backward = False
        self._steps, self._first_weights, self._optimiser = 0, None, {"rate": None}
        self._is_between_steps = False
        self.when_a_kill_could_come = lambda steps: None

    def note(self, event, **facts):
        self._file.write(json.dumps({"event": event, **facts}) + "\n")

    def install(self):
        """For the rest of this process."""
        _installed.append(self)
        _wrap(torch.nn.Module, "__call__", self._call)
        _wrap(torch.autograd, "backward", self._backward)
        _wrap(torch.nn.Module, "zero_grad", self._zero_grad)
        _wrap(torch.optim.Optimizer, "zero_grad", self._zero_grad)
        _wrap(warnings, "_showwarnmsg", self._warn)
        warnings.simplefilter("always", UserWarning)
        optimisers.register_optimizer_step_pre_hook(_with_weights(self.before_step))
        optimisers.register_optimizer_step_pre_hook(self._note_optimiser)
        optimisers.register_optimizer_step_post_hook(_with_weights(self.after_step))
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: self.note("warning", text=record.getMessage())
        logging.getLogger("evenbatch").addHandler(handler)

    def _call(self, stock, module, *arguments, **options):
        if self._in_model or self._in_backward or not self._adapter.is_model(module):
            return stock(module, *arguments, **options)
        number = self._note_forward(module, arguments, options)
        self._in_model = True
        try:
            outputs = stock(module, *arguments, **options)
        finally:
            self._in_model = False
        self._watch_gradients(number, outputs)
        return outputs

    @torch.compiler.disable
    def _note_forward(self, module, arguments, options):
        if self._steps == self._kill_after and module.training and torch.is_grad_enabled():
            self._kill_after = None
            os.kill(os.getpid(), getattr(self._adapter, "KILL", signal.SIGKILL))
        if self._is_between_steps and module.training and torch.is_grad_enabled():
            self._is_between_steps = False
            self.when_a_kill_could_come(self._steps)
        number, (ids, sizes) = next(self._numbers), self._adapter.read(arguments, options)
        self.note("forward", number=number, ids=ids, sizes=sizes)
        return number

    @torch.compiler.disable
    def _watch_gradients(self, number, outputs):
        for tensor in _tensors_in(outputs):
            if tensor.requires_grad:
                tensor.register_hook(functools.partial(self._reached, number))

    def _reached(self, number, gradient):
        # Forces are gradients too, but come from `autograd.grad`.
        # What is not finite is no sample's gradient. If it reaches the weights, they show it.
        if (
            self._in_backward
            and gradient is not None
            and _whole(gradient).nan_to_num(0, 0, 0).any()
        ):
            self.note("loss", number=number)

    def _backward(self, stock, *arguments, **options):
        outer, self._in_backward = self._in_backward, True
        try:
            return stock(*arguments, **options)
        finally:
            self._in_backward = outer

    def _zero_grad(self, stock, *arguments, **options):
        self.note("cleared")
        return stock(*arguments, **options)

    def _warn(self, stock, warning):
        # Whatever its stacklevel says, the frame before the wrapper called `warnings.warn`.
        if sys._getframe(2).f_globals.get("__name__", "").startswith("evenbatch"):
            self.note("warning", text=str(warning.message))
        stock(warning)

    def _note_optimiser(self, optimiser, *_):
        """Its rate, and the size of this rank's part of its state, as a step begins."""
        parts = (getattr(t, "_local_tensor", t) for t in _tensors_in(optimiser.state))
        state = sum(float(part.detach().cpu().double().abs().sum()) for part in parts)
        self._optimiser = {"rate": float(optimiser.param_groups[0]["lr"]), "state": state}

    def before_step(self, weights):
        if self._first_weights is None and not _pauses:
            self._first_weights = weights()

    def after_step(self, weights):
        # To make an optimiser's state, torch's distributed checkpoints take a step of size 0.
        if _pauses or any(
            frame.f_code.co_name == "_init_optim_state" for frame, _ in traceback.walk_stack(None)
        ):
            return
        self._steps += 1
        self._is_between_steps = True
        self.note("step", **self._optimiser)
        torch.save([self._first_weights, weights()], self._path.with_suffix(".pt"))


def _with_weights(method):
    """Return a hook for an optimiser, which hands `method` a function that reads the weights."""
    return lambda optimiser, *_: method(lambda: _flat(_parameters_of(optimiser)))


def _parameters_of(optimiser):
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]


def _flat(parameters):
    return torch.cat([_whole(p.detach()).cpu().double().ravel() for p in parameters])


def _wrap(owner, name, wrapper):
    """`wrapper` gets the original function first."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapped(*arguments, **options):
        return stock(*arguments, **options) if _pauses else wrapper(stock, *arguments, **options)

    setattr(owner, name, wrapped)


def _whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _tensors_in(value):
    if torch.is_tensor(value):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(part)
    elif isinstance(value, torch.ScriptObject) and hasattr(value, "blocks"):  # metatensor's
        yield from (block.values for block in value.blocks())

"""Find out who wrote the code that computes a trainer's loss: a library that we know, or the user.

We know what the libraries' own losses are means over. Of any other code we know nothing, and the
user must say. Code is told apart by where it is defined, never by its name.
"""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from transformers import PreTrainedModel

from ...support import is_a, package_of, packages_behind

_OF_TRAINERS = {"transformers", "evenbatch"}
# These wrap or replace a model's `forward`, for speed or precision, and keep its loss.
_OF_MODELS = {"transformers", "peft", "accelerate", "torch", "trl", "liger_kernel", "contextlib"}
_COMPUTE_THE_LOSS = {"forward", "__call__", "loss_function"}


def users_override(trainer: Any, method: str, known: Collection[type] = ()) -> str | None:
    """Return the name of an override of a trainer's method, unless it is in a `known` class."""
    if method in vars(trainer):
        return f"The function that was assigned to trainer.{method}"
    for kind in type(trainer).__mro__:
        is_defined = method in vars(kind) and kind not in known
        if is_defined and not packages_behind(vars(kind)[method]) <= _OF_TRAINERS:
            return f"{kind.__name__}.{method}"
    return None


def users_counter(trainer: Any) -> str | None:
    """Return the name of the user's method that counts `num_items_in_batch`, if there is one."""
    counter = users_override(trainer, "_get_num_items_in_batch")
    return counter or users_override(trainer, "get_batch_samples")


def wrappers_and_model(trainer: Any) -> list[Any]:
    """Return PEFT's wrapper, if there is one, and the model itself. Other wrappers are left out."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    model = trainer.accelerator.unwrap_model(getattr(model, "_orig_mod", model))
    if is_a(model, "peft.peft_model", "PeftModel"):
        return [model, model.get_base_model()]
    if is_a(model, "peft.mixed_model", "PeftMixedModel"):
        return [model, model.base_model.model]
    return [model]


def inner_model(trainer: Any) -> Any:
    """Return the trainer's model without the wrappers of DDP, the compiler and PEFT."""
    return wrappers_and_model(trainer)[-1]


def library_class_of(model: Any) -> type | None:
    """Return the class of transformers or PEFT that a model is, or directly extends."""
    for kind in type(model).__mro__:
        is_model = issubclass(kind, torch.nn.Module) and kind is not PreTrainedModel
        if is_model and package_of(kind) in ("transformers", "peft"):
            return kind
    return None


def users_code_in(model: Any) -> str | None:
    """Return the name of a model's method that is no library's, and may compute its loss."""
    name, library_class = type(model).__name__, library_class_of(model)
    if library_class is None:
        return f"{name}.forward"
    # A library's `forward` may leave a part of its loss to another method of its class.
    methods = {key for key, value in vars(library_class).items() if inspect.isfunction(value)}
    methods.discard("__init__")
    classes = type(model).__mro__
    for kind in classes[: classes.index(library_class)]:
        if overridden := sorted((methods | _COMPUTE_THE_LOSS) & vars(kind).keys()):
            return f"{kind.__name__}.{overridden[0]}"
    if not packages_behind(model.forward) <= _OF_MODELS:
        return f"The function that was assigned to {name}.forward"
    if not packages_behind(vars(model).get("_loss_function")) <= _OF_MODELS:
        return f"The function that was assigned to {name}.loss_function"
    if getattr(model, "_modules", {}).keys() & {"loss_function", "_loss_function"}:
        return f"The module that was assigned to {name}.loss_function"
    return None


def has_users_hooks(model: Any) -> bool:
    """Return whether a forward hook of the user's is on the model, or on one of its parts."""
    for part in model.modules():
        for hook in (*part._forward_hooks.values(), *part._forward_pre_hooks.values()):
            if not packages_behind(hook) <= _OF_MODELS | {"evenbatch", "deepspeed"}:
                return True
    return False


def prompt_config_of(trainer: Any) -> Any:
    """Return PEFT's config, if it learns virtual tokens that go before each row. Else None."""
    model = wrappers_and_model(trainer)[0]
    config = model.active_peft_config if is_a(model, "peft.peft_model", "PeftModel") else None
    return config if config is not None and config.is_prompt_learning else None


def has_prompt_in_rows(trainer: Any) -> bool:
    """Return whether virtual tokens are part of each row. Prefix tuning puts them into a cache."""
    config = prompt_config_of(trainer)
    return config is not None and config.peft_type not in ("PREFIX_TUNING", "CARTRIDGE")

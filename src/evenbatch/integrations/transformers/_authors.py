"""Find out who wrote the code that computes a trainer's loss: a library that we know, or the user.

We know what the libraries' own losses are means over. Of any other code we know nothing, and the
user must say. Code is told apart by where it is defined, never by its name. `_loss` asks
these questions to choose between a known rule and a request for `loss_unit`.
"""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer

from ...support import is_a, package_of, packages_behind

_TRAINER_PACKAGES = {"transformers", "evenbatch"}
# These wrap or replace a model's `forward`, for speed or precision, and keep its loss.
_MODEL_PACKAGES = {
    "transformers",
    "peft",
    "accelerate",
    "torch",
    "trl",
    "liger_kernel",
    "contextlib",
}
_LOSS_METHODS = {"forward", "__call__", "loss_function"}


def users_override(trainer: Trainer, method: str, known: Collection[type] = ()) -> str | None:
    """Return a name for the user's override of a trainer's method, or None if there is none.

    The name is for error messages. An override in one of the `known` classes does not count.
    """
    if method in vars(trainer):
        return f"The function that was assigned to trainer.{method}"
    for cls in type(trainer).__mro__:
        is_defined = method in vars(cls) and cls not in known
        # It is the user's if any of its code comes from outside transformers and evenbatch.
        if is_defined and not packages_behind(vars(cls)[method]) <= _TRAINER_PACKAGES:
            return f"{cls.__name__}.{method}"
    return None


def users_counter(trainer: Trainer) -> str | None:
    """Return the name of the user's method that counts `num_items_in_batch`, if there is one."""
    counter = users_override(trainer, "_get_num_items_in_batch")
    return counter or users_override(trainer, "get_batch_samples")


def wrappers_and_model(trainer: Trainer) -> list[Any]:
    """Return PEFT's wrapper, if there is one, and the model itself. Other wrappers are left out."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    # `torch.compile` keeps the model that it wraps in `_orig_mod`.
    model = trainer.accelerator.unwrap_model(getattr(model, "_orig_mod", model))
    if is_a(model, "peft.peft_model", "PeftModel"):
        return [model, model.get_base_model()]
    if is_a(model, "peft.mixed_model", "PeftMixedModel"):
        return [model, model.base_model.model]
    return [model]


def inner_model(trainer: Trainer) -> Any:
    """Return the trainer's model without the wrappers of DDP, the compiler and PEFT."""
    return wrappers_and_model(trainer)[-1]


def library_class_of(model: torch.nn.Module) -> type | None:
    """Return the nearest class of transformers or PEFT among a model's classes, or None."""
    for cls in type(model).__mro__:
        # A user's own model may inherit from `PreTrainedModel`, which computes no loss.
        is_model = issubclass(cls, torch.nn.Module) and cls is not PreTrainedModel
        if is_model and package_of(cls) in ("transformers", "peft"):
            return cls
    return None


def users_code_in(model: torch.nn.Module) -> str | None:
    """Return a name for the user's code in a model that may compute its loss, or None.

    That is a model class of the user's, a subclass that overrides a method of the library's, or a
    `forward` or `loss_function` that was assigned to the model. The name is for error messages.
    """
    name = type(model).__name__
    library_class = library_class_of(model)
    if library_class is None:
        return f"{name}.forward"
    # A library's `forward` may leave a part of its loss to another method of its class.
    methods = {key for key, value in vars(library_class).items() if inspect.isfunction(value)}
    methods.discard("__init__")
    classes = type(model).__mro__
    # The classes that come before the library's in this order are the user's.
    for cls in classes[: classes.index(library_class)]:
        if overridden := sorted((methods | _LOSS_METHODS) & vars(cls).keys()):
            return f"{cls.__name__}.{overridden[0]}"
    if not packages_behind(model.forward) <= _MODEL_PACKAGES:
        return f"The function that was assigned to {name}.forward"
    # `PreTrainedModel.loss_function` is a property, whose setter writes to `_loss_function`.
    if not packages_behind(vars(model).get("_loss_function")) <= _MODEL_PACKAGES:
        return f"The function that was assigned to {name}.loss_function"
    # torch keeps an attribute that is a module, such as `nn.MSELoss()`, in `_modules`.
    if getattr(model, "_modules", {}).keys() & {"loss_function", "_loss_function"}:
        return f"The module that was assigned to {name}.loss_function"
    return None


def has_users_hooks(model: Any) -> bool:
    """Return whether a forward hook of the user's is on the model, or on one of its parts."""
    for part in model.modules():
        for hook in (*part._forward_hooks.values(), *part._forward_pre_hooks.values()):
            if not packages_behind(hook) <= _MODEL_PACKAGES | {"evenbatch", "deepspeed"}:
                return True
    return False


def prompt_config_of(trainer: Trainer) -> Any:
    """Return PEFT's config, if it learns virtual tokens that go before each row. Else None."""
    model = wrappers_and_model(trainer)[0]
    if not is_a(model, "peft.peft_model", "PeftModel"):
        return None
    config = model.active_peft_config
    if config is None or not config.is_prompt_learning:
        return None
    return config


def has_prompt_in_rows(trainer: Trainer) -> bool:
    """Return whether PEFT puts learnt ("virtual") tokens at the start of each row of the input.

    That changes what a causal model's loss is a mean over. A row's first label is usually skipped,
    since no token comes before it. After virtual tokens it is predicted too, and so must count.
    """
    config = prompt_config_of(trainer)
    # PEFT's methods "prefix tuning" and "Cartridges" put what they learn into the attention's cache
    # of keys and values instead, and leave the rows as they are.
    return config is not None and config.peft_type not in ("PREFIX_TUNING", "CARTRIDGE")

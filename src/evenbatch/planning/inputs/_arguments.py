"""Turn the keyword arguments of a plan or a stream into checked `Options`.

Most options are checked alone, as `_options` declares. Those that depend on the sizes' names or on
each other are checked here. Last, `_conflicts` refuses the combinations that cannot be planned.
"""

from collections.abc import Mapping
from typing import Any

from ...support import PlanError
from ._checks import truth, whole
from ._conflicts import refuse_senseless
from ._options import MODES, PLAIN, Options


def check_options(names: tuple[str, ...], arguments: Mapping[str, Any]) -> Options:
    """Turn `Plan`'s keyword arguments into `Options`, or raise `PlanError`."""
    modes = [mode for mode in MODES if arguments[mode] is not None]
    if len(modes) != 1 and modes != ["max_total", "global_batch_size"]:
        hint = ""
        if "max_total" in modes:
            hint = (
                " To keep a step's count under a cap, give global_batch_size (batch_size × ranks) "
                "beside max_total. To cap a batch's count, use max_samples."
            )
        raise PlanError(
            "Give exactly one of max_total, batch_size and global_batch_size; "
            f"got {' and '.join(modes) or 'none'}.{hint}"
        )

    padded_per = _counting_size(arguments["padded_per"], names)
    padded = truth("padded", arguments["padded"]) or padded_per is not None
    arguments = {**arguments, "remainder": remainder_in(arguments), "padded": padded}
    declared = Options.declared().items()
    chunks = arguments["chunks"]
    caps = _bounds("max_total", arguments["max_total"], names, names, least=1)
    options = Options(
        max_total=caps,
        padded_per=padded_per,
        min_total=_bounds(
            "min_total", arguments["min_total"], names, tuple(caps or names), least=0
        ),
        in_memory=chunks and int(chunks.in_memory),
        loader_workers=chunks and int(chunks.loader_workers),
        short_batches=chunks and (bool(chunks.short_batches) or None),
        **{name: option.check(name, arguments[name]) for name, option in declared if option.check},
    )
    if isinstance(options.oversize, Mapping) and not set(options.oversize) <= set(caps or ()):
        raise PlanError(
            f"oversize names {list(options.oversize)}, but max_total caps {list(caps or ())}. "
            "Name only sizes that have a cap."
        )
    refuse_senseless(options)
    return options


def _counting_size(name: Any, names: tuple[str, ...]) -> str | None:
    """Return the size that `padded_per` names, after checking that there is another to pad."""
    if name is None:
        return None
    if not isinstance(name, str) or name not in names or len(names) < 2:
        have = "one plain array" if names == (PLAIN,) else str(list(names))
        raise PlanError(
            f"padded_per={name!r} must name one of two or more sizes, but the sizes are {have}. "
            "Give them as a mapping, such as {'atoms': atoms, 'neighbors': most_neighbours}, with "
            "padded_per='atoms'."
        )
    return name


def remainder_in(arguments: Mapping[str, Any]) -> Any:
    """Return the `remainder` that the arguments `remainder` and `drop_last` ask for together."""
    drops = truth("drop_last", arguments["drop_last"])
    remainder = arguments["remainder"]
    if drops and remainder not in (None, "drop"):
        raise PlanError(
            f"drop_last=True means remainder='drop', but remainder={remainder!r}. Give one of them."
        )
    if remainder is None:
        return "drop" if drops else "fill"
    return remainder


def _bounds(
    option: str, value: Any, names: tuple[str, ...], implied: tuple[str, ...], least: int
) -> dict[str, int] | None:
    """Check a cap or a floor, and return it by the names of the sizes. A floor of 0 is left out.

    Args:
        implied: the sizes that a plain number could mean. It is refused if there are several.
        least: the lowest value that is allowed.
    """
    if value is None:
        return None
    if not isinstance(value, Mapping):
        if len(implied) > 1:
            raise PlanError(
                f"{option}={value!r} does not say which of the sizes {list(implied)} it bounds. "
                f"Give a mapping, such as {option}={{{implied[0]!r}: {value!r}}}."
            )
        value = {implied[0]: whole(option, value, least)}
    if not value and least:
        raise PlanError(f"{option} is an empty mapping. Cap at least one of {list(names)}.")
    for name in value:
        if name not in names:
            have = "one plain array" if names == (PLAIN,) else str(list(names))
            raise PlanError(
                f"{option} names {name!r}, but the sizes are {have}. "
                "Give the sizes as a mapping with that key, or bound a size that exists."
            )
    bounds = {name: whole(f"{option}[{name!r}]", value[name], least) for name in sorted(value)}
    return {name: bound for name, bound in bounds.items() if bound} or None

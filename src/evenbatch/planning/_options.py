"""A plan's options, checked against each other and against the names of the sizes."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._errors import PlanError

MODES = ("max_total", "batch_size", "global_batch_size")
OVERSIZE = ("error", "alone", "skip")
REMAINDER = ("fill", "drop", "uneven", "error")
ALGORITHM = 2  # the newest. A change to any batch needs the next number.
MAX_LANES, MAX_DRAWS = 1 << 24, 1 << 33  # far beyond any job; more would only exhaust the memory
MAX_SIZE = 1 << 40
PLAIN = "size"  # the name of sizes that came as one array


@dataclasses.dataclass(frozen=True)
class Options:
    """Everything but the sizes and the cost that a plan depends on, as plain data."""

    max_total: dict[str, int] | None
    batch_size: int | None
    global_batch_size: int | None
    min_total: dict[str, int] | None
    max_samples: int | None
    padded: bool
    pad_to_multiple_of: int
    window: int | None
    accumulation_steps: int
    oversize: str
    remainder: str
    num_replicas: int
    seed: int
    shuffle: bool
    num_samples: int | None = None
    one_source_per_batch: bool | None = None
    in_memory: int | None = None  # both None without chunks
    loader_workers: int | None = None
    algorithm: int = 1

    def as_data(self) -> dict[str, Any]:
        """Without None and algorithm 1, so that a new option changes no older fingerprint."""
        return {
            key: dict(value) if isinstance(value, dict) else value
            for key, value in vars(self).items()
            if value is not None and (key, value) != ("algorithm", 1)
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Options":
        values: Any = {field.name: data.get(field.name) for field in dataclasses.fields(cls)}
        for bound in ("max_total", "min_total"):
            values[bound] = values[bound] and dict(sorted(values[bound].items()))
        return cls(**values | {"algorithm": data.get("algorithm", 1)})

    @property
    def lanes(self) -> int:
        """Batches in a step. Lane `l` is micro-batch `l // ranks` of rank `l % ranks`."""
        return self.num_replicas * self.accumulation_steps

    @property
    def step_samples(self) -> int:
        """Samples in a whole step, under a fixed count."""
        return self.global_batch_size or (self.batch_size or 0) * self.lanes

    def with_ranks(self, num_replicas: int) -> "Options":
        options = dataclasses.replace(self, num_replicas=num_replicas)
        _refuse_senseless(options)
        return options

    def with_algorithm(self, algorithm: int) -> "Options":
        return dataclasses.replace(self, algorithm=algorithm)

    def is_traded_for(self, other: "Options") -> bool:
        """Whether `other` at most trades ranks for accumulation, or the reverse."""
        split = {"num_replicas": other.num_replicas, "accumulation_steps": other.accumulation_steps}
        return self.lanes == other.lanes and vars(self) | split == vars(other)

    def lane_words(self) -> str:
        words = f"num_replicas={self.num_replicas}"
        if self.accumulation_steps > 1:
            words += f" × accumulation_steps={self.accumulation_steps}"
        return words


def bound_words(option: str, name: str, value: int) -> str:
    return f"{option}={value}" if name == PLAIN else f"{option}[{name!r}]={value}"


def check_options(names: tuple[str, ...], given: Mapping[str, Any]) -> Options:
    """Turn `Plan`'s keyword arguments into `Options`, or raise `PlanError`."""
    modes = [mode for mode in MODES if given[mode] is not None]
    if len(modes) != 1:
        hint = " To cap the count beside a total, use max_samples." if "max_total" in modes else ""
        raise PlanError(
            "Give exactly one of max_total, batch_size and global_batch_size; "
            f"got {' and '.join(modes) or 'none'}.{hint}"
        )

    def optional(option: str, most: int | None = None) -> int | None:
        return None if given[option] is None else whole(option, given[option], 1, most)

    chunks = given["chunks"]
    caps = _bounds("max_total", given["max_total"], names, names, least=1)
    options = Options(
        max_total=caps,
        batch_size=optional("batch_size"),
        global_batch_size=optional("global_batch_size"),
        min_total=_bounds("min_total", given["min_total"], names, tuple(caps or names), least=0),
        max_samples=optional("max_samples"),
        padded=_flag("padded", given["padded"]),
        pad_to_multiple_of=optional("pad_to_multiple_of", MAX_SIZE) or 1,
        window=optional("window"),
        accumulation_steps=whole("accumulation_steps", given["accumulation_steps"], 1),
        oversize=_choice("oversize", given["oversize"], OVERSIZE),
        remainder=_remainder(given["remainder"], given["drop_last"]),
        num_replicas=whole("num_replicas", given["num_replicas"], 1),
        seed=whole("seed", given["seed"]),
        shuffle=_flag("shuffle", given["shuffle"]),
        num_samples=optional("num_samples"),
        one_source_per_batch=_flag("one_source_per_batch", given["one_source_per_batch"]) or None,
        in_memory=chunks and int(chunks.in_memory),
        loader_workers=chunks and int(chunks.loader_workers),
        algorithm=ALGORITHM if given["algorithm"] is None else known_algorithm(given["algorithm"]),
    )
    _refuse_senseless(options)
    return options


def known_algorithm(value: Any) -> int:
    if (algorithm := whole("algorithm", value, 1)) > ALGORITHM:
        raise PlanError(
            f"algorithm={algorithm} is unknown: this release has 1 to {ALGORITHM}. "
            "Name one of those, or upgrade evenbatch."
        )
    return algorithm


def whole(option: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    """`value` as an int. Whole floats such as `1e5` pass; truth values and fractions do not."""
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise PlanError(f"{option} must be a whole number, not {value!r}.")
    number = int(value)
    if least is not None and (number < least or (most is not None and number > most)):
        allowed = f"at least {least}" if most is None else f"from {least} to {most}"
        raise PlanError(f"{option} must be {allowed}, not {number}.")
    return number


def _flag(option: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise PlanError(f"{option} must be True or False, not {value!r}.")
    return bool(value)


def _choice(option: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise PlanError(f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def _remainder(remainder: Any, drop_last: Any) -> str:
    implied = "drop" if _flag("drop_last", drop_last) else "fill"
    chosen = implied if remainder is None else _choice("remainder", remainder, REMAINDER)
    if drop_last and chosen != "drop":
        raise PlanError(
            f"drop_last=True means remainder='drop', but remainder={chosen!r}. Give one of them."
        )
    return chosen


def _bounds(
    option: str, value: Any, names: tuple[str, ...], implied: tuple[str, ...], least: int
) -> dict[str, int] | None:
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


def _refuse_senseless(options: Options) -> None:
    if options.lanes > MAX_LANES:
        raise PlanError(
            f"{options.lane_words()} makes {options.lanes:,} batches a step, and the limit is "
            f"{MAX_LANES:,}. Pass the number of data-parallel processes as num_replicas."
        )
    if (options.num_samples or 0) > MAX_DRAWS:
        raise PlanError(
            f"num_samples={options.num_samples} is above the limit of {MAX_DRAWS:,}, since an "
            "epoch's draws are held in memory. Lower it and train for more epochs."
        )
    if options.max_total is None:
        mode = "batch_size" if options.batch_size else "global_batch_size"
        for option, used in (
            ("min_total", options.min_total),
            ("max_samples", options.max_samples),
            ("oversize", options.oversize != "error"),
        ):
            if used:
                raise PlanError(
                    f"{option} applies only beside max_total, not with {mode}. "
                    f"Remove {option}, or use max_total with max_samples."
                )
        if options.step_samples < options.lanes:
            raise PlanError(
                f"global_batch_size={options.global_batch_size} cannot give a sample to each of "
                f"a step's {options.lanes} batches ({options.lane_words()}). "
                f"Raise it to {options.lanes} or more."
            )
    elif options.window is not None:
        raise PlanError(
            "window applies only to batch_size and global_batch_size: max_total always packs "
            "over the whole epoch. Remove window."
        )
    if options.pad_to_multiple_of > 1 and not options.padded:
        raise PlanError("pad_to_multiple_of needs padded=True. Set that, or remove it.")
    for name, floor in (options.min_total or {}).items():
        cap = (options.max_total or {}).get(name, floor)
        if floor > cap:
            raise PlanError(
                f"{bound_words('min_total', name, floor)} is above "
                f"{bound_words('max_total', name, cap)}. Lower the floor or raise the cap."
            )

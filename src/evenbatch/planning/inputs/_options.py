"""`Options`: a plan's options as plain data, and what follows from them.

Each is declared once, and its check, its stored form and its command-line flag follow from that.
`_arguments` makes them from the user's arguments.
"""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ...support import PlanError
from ._algorithms import ALGORITHM, Features, features_of, known_algorithm
from ._checks import choice, positive, positive_or_none, share_or_none, truth, whole
from ._totals import PADDED, SUMMED, Total

MODES = ("max_total", "batch_size", "global_batch_size")
# Far beyond any job; more would only exhaust the memory.
MAX_STEP_BATCHES, MAX_DRAWS = 1 << 24, 1 << 33
MAX_SIZE = 1 << 40
MAX_WIDTHS = 1 << 20
_OVERSIZE = ("error", "alone", "skip")
PLAIN = "size"  # the name of sizes that came as one array


class Declared(NamedTuple):
    """How an option is checked, and how the command takes it.

    Attributes:
        help: for its flag.
        check: from its name and the given value to the value that is kept. None where
            `check_options` must look at other options too.
        takes: on the command line: `int`, `float`, `bool`, `str`, `dict` for `[NAME=]N`, `list` for
            `N[,N...]`, or the choices.
        flags: if they are not simply its name.
    """

    help: str
    check: Callable[[str, Any], Any] | None
    takes: Any = int
    flags: tuple[str, ...] = ()


def _option(*declared: Any, absent: Any = None) -> Any:
    """Declare a field of `Options`, from the fields of `Declared`.

    `absent` is what stored data means by leaving the option out.
    """
    return dataclasses.field(default=absent, metadata={"declared": Declared(*declared)})


def _one_of(text: str, *choices: str) -> tuple[Any, ...]:
    """Return the fields of `Declared` for an option that takes one of these choices."""
    return text, functools.partial(choice, choices=choices), choices


def _oversize(option: str, value: Any) -> str | dict[str, str]:
    """Check `oversize`, which is one choice, or a choice for each capped size."""
    if not isinstance(value, Mapping):
        return choice(option, value, choices=_OVERSIZE)
    return {
        name: choice(f"{option}[{name!r}]", value[name], choices=("alone", "skip"))
        for name in sorted(value)
    }


def _multiple(option: str, value: Any) -> int:
    """Check `pad_to_multiple_of`, for which None means 1."""
    return 1 if value is None else whole(option, value, 1, MAX_SIZE)


def _true_or_none(option: str, value: Any) -> bool | None:
    """Check a truth value. False becomes None, so that stored options leave it out."""
    return truth(option, value) or None


def _above_one(option: str, value: Any) -> int | None:
    """Check a count. 1 becomes None, so that it gives the same plan as leaving the option out."""
    number = positive_or_none(option, value)
    return None if number == 1 else number


def _amount_or_none(option: str, value: Any) -> float | None:
    """Check a finite number that is not negative, or None."""
    if value is None:
        return None
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 <= float(value) < math.inf:
        raise PlanError(f"{option} must be a number from 0 up, not {value!r}.")
    return float(value)


def _count_or_widths(option: str, value: Any) -> int | tuple[int, ...] | None:
    """Check `shapes`, and return a number of shapes, the ascending widths, or None."""
    if isinstance(value, str) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
        return positive_or_none(option, value)
    listed = list(itertools.islice(value, MAX_WIDTHS + 1))
    if len(listed) > MAX_WIDTHS:
        raise PlanError(
            f"{option} lists more widths than the limit of {MAX_WIDTHS:,}. List fewer, or give "
            "how many to choose."
        )
    widths = {whole(f"A width in {option}", width, 1, MAX_SIZE) for width in listed}
    if not widths:
        raise PlanError(f"{option} is an empty list. Give some widths, or how many to choose.")
    return tuple(sorted(widths))


def _algorithm(option: str, value: Any) -> int:
    """Check `algorithm`, for which None means the newest."""
    return ALGORITHM if value is None else known_algorithm(value)


@dataclasses.dataclass(frozen=True)
class Options:
    """Everything but the sizes and the cost that a plan depends on, as plain data."""

    max_total: Mapping[str, int] | None = _option(
        "cap on a batch's total size; repeat for several sizes", None, dict
    )
    batch_size: int | None = _option("samples in each batch", positive_or_none)
    global_batch_size: int | None = _option("samples in each step, split by cost", positive_or_none)
    num_replicas: int = _option(
        "data-parallel ranks (default 1)", positive, int, ("--ranks", "--num-replicas")
    )
    min_total: Mapping[str, int] | None = _option("floor on a batch's total size", None, dict)
    max_samples: int | None = _option(
        "cap on a batch's count, beside --max-total", positive_or_none
    )
    min_samples: int | None = _option("floor on a batch's count", _above_one)
    padded: bool = _option("a batch's total is count x longest", truth, bool)
    padded_per: str | None = _option(
        "the size that counts a sample's padded entries, such as atoms", None, str
    )
    batch_overhead: float | None = _option(
        "with --padded-per: what a batch costs beyond its samples, in mean samples",
        _amount_or_none,
        float,
    )
    pad_to_multiple_of: int = _option("round lengths up to this, with --padded", _multiple)
    extra_padding: float | None = _option(
        "padding that may be spent on changing batches between epochs", share_or_none, float
    )
    shapes: int | tuple[int, ...] | None = _option(
        "how many fixed shapes, or their widths as 64,128,512", _count_or_widths, list
    )
    rows: int | None = _option("a batch is this many rows, each under --max-total", _above_one)
    window: int | None = _option(
        "steps whose samples may be regrouped, under a fixed count", positive_or_none
    )
    accumulation_steps: int = _option("batches for each rank in a step", positive)
    in_memory: int | None = _option("chunks that a loader worker holds", None)
    loader_workers: int | None = _option("the DataLoader's workers, with chunks", None)
    short_batches: bool | None = _option(
        "the longest samples in memory may form a short batch, with chunks", None, bool
    )
    num_samples: int | None = _option("draws in an epoch", positive_or_none)
    one_source_per_batch: bool | None = _option("never mix sources in a step", _true_or_none, bool)
    oversize: str | Mapping[str, str] = _option("what to do above a cap", _oversize, _OVERSIZE)
    remainder: str = _option(
        *_one_of("what to do if ranks cannot get equal shares", "fill", "drop", "uneven", "error")
    )
    seed: int = _option("the same on every rank", whole)
    shuffle: bool = _option("the same batches each epoch", truth, bool, ("--no-shuffle",))
    algorithm: int = _option(
        "the version of the planner (default: the newest)", _algorithm, absent=1
    )

    @classmethod
    def declared(cls) -> dict[str, Declared]:
        """Return how each option is checked and given, by its name."""
        return {field.name: field.metadata["declared"] for field in dataclasses.fields(cls)}

    def as_data(self) -> dict[str, Any]:
        """Return the options as JSON data.

        Absent ones are left out, so that a new option changes no older fingerprint.
        """
        return {name: _as_json(value) for name, value in self._present.items()}

    @functools.cached_property  # a loader may store the options after every batch
    def _present(self) -> dict[str, Any]:
        """The options that differ from what leaving them out would mean."""
        return {
            field.name: value
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != field.default
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Options":
        """Make options from what `as_data` returned. They are not checked again."""
        values: Any = {
            name: _from_json(value) for name, value in data.items() if name in cls.declared()
        }
        return cls(**values)

    @property
    def features(self) -> Features:
        """What `algorithm` switches on."""
        return features_of(self.algorithm)

    @property
    def total(self) -> Total:
        """How a batch's total is counted."""
        return PADDED if self.padded else SUMMED

    def oversize_of(self, name: str) -> str:
        """Return what happens to a sample above the cap on this size. By default it goes alone."""
        return self.oversize if isinstance(self.oversize, str) else self.oversize.get(name, "alone")

    @property
    def has_lone_samples(self) -> bool:
        """Whether a sample above some cap gets a batch to itself."""
        return any(self.oversize_of(name) == "alone" for name in self.max_total or ())

    @property
    def step_batches(self) -> int:
        """Batches in a step. They are in step order: each rank's first, each rank's second, ..."""
        return self.num_replicas * self.accumulation_steps

    @property
    def step_samples(self) -> int:
        """Samples in a whole step, under a fixed count."""
        return self.global_batch_size or (self.batch_size or 0) * self.step_batches

    @property
    def least_samples(self) -> int:
        """The fewest samples that a batch may have."""
        return self.min_samples or 1

    @property
    def has_floor(self) -> bool:
        """Whether a batch's total or its count has a lower bound."""
        return bool(self.min_total or self.min_samples)

    @property
    def cuts_steps(self) -> bool:
        """Whether steps are drawn first, and each is then cut into as many batches as it needs."""
        return bool(self.global_batch_size and self.max_total) or self.fills_steps

    @property
    def fills_steps(self) -> bool:
        """Whether steps have no fixed count, and are filled up to the cap on `padded_per`."""
        return bool(self.padded_per and self.window and not self.step_samples)

    @property
    def steps_in_window(self) -> int | None:
        """`window`, or None where that is left to the planner. Under `padded_per` it is 1."""
        if self.window:
            return self.window
        return 1 if self.padded_per and self.step_samples else None

    @property
    def has_widths(self) -> bool:
        """Whether each batch is padded to one of a few widths."""
        return bool(self.shapes and self.padded)

    @property
    def stride(self) -> int:
        """How far one step moves a position in the epoch.

        A position is `steps × stride`, plus the batches that a rank has had of the next step.
        """
        if self.cuts_steps:  # no rank has more batches in a step than this
            return self.step_samples or MAX_STEP_BATCHES
        return self.accumulation_steps

    def row_by_row(self) -> "Options":
        """Return the options under which each of a batch's `rows` is a batch of its own."""
        rows = self.rows or 1
        return dataclasses.replace(
            self,
            rows=None,
            accumulation_steps=self.accumulation_steps * rows,
            max_samples=self.max_samples and self.max_samples // rows,
            remainder="drop" if self.remainder == "drop" else "fill",
        )

    def before_cutting(self) -> "Options":
        """Return the options under which the steps are drawn, where `cuts_steps` holds."""
        if not self.fills_steps:
            return self.without_cap()
        assert self.max_total and self.padded_per
        return dataclasses.replace(
            self,
            max_total={self.padded_per: self.max_total[self.padded_per]},
            padded=False,
            padded_per=None,
            batch_overhead=None,
            pad_to_multiple_of=1,
            window=None,
        )

    def without_cap(self) -> "Options":
        """Return the options without `max_total` and those that depend on it."""
        return dataclasses.replace(
            self, max_total=None, max_samples=None, oversize="error", shapes=None
        )

    def floor_words(self) -> str:
        """Return the names of the floors that are set, for advice in a message."""
        given = [name for name in ("min_total", "min_samples") if getattr(self, name)]
        return " or ".join(given or ["min_total"])

    def with_ranks(self, num_replicas: int) -> "Options":
        """Return the options for other ranks. `PlanView.with_options` checks that they fit."""
        return dataclasses.replace(self, num_replicas=num_replicas)

    def with_algorithm(self, algorithm: int) -> "Options":
        return dataclasses.replace(self, algorithm=algorithm)

    def is_traded_for(self, other: "Options") -> bool:
        """Return whether `other` is the same, but for trading ranks and accumulation steps."""
        traded = dataclasses.replace(
            self, num_replicas=other.num_replicas, accumulation_steps=other.accumulation_steps
        )
        return self.step_batches == other.step_batches and traded == other

    def rank_words(self) -> str:
        """Return the options that set a step's number of batches, as a message names them."""
        words = f"num_replicas={self.num_replicas}"
        if self.accumulation_steps > 1:
            words += f" × accumulation_steps={self.accumulation_steps}"
        return words


def _as_json(value: Any) -> Any:
    """Return an option's value with a list for a tuple, and a copy of any dict."""
    if isinstance(value, tuple):
        return list(value)
    return dict(value) if isinstance(value, dict) else value


def _from_json(value: Any) -> Any:
    """Return a stored value as `Options` holds it: a list as a tuple, and a dict sorted."""
    if isinstance(value, list):
        return tuple(value)
    return dict(sorted(value.items())) if isinstance(value, dict) else value


def bound_words(option: str, name: str, value: int) -> str:
    """Return a bound as a message names it, such as "max_total['atoms']=512"."""
    return f"{option}={value}" if name == PLAIN else f"{option}[{name!r}]={value}"

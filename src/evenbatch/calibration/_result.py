"""`Calibration`: what `calibrate` has measured, and how it goes into a plan and into a file.

A plan sees a calibration as one more size, "memory", which holds each sample's predicted bytes and
has a cap. `calibrated_arguments` makes those arguments for the sampler, streams and integrations.
"""

import dataclasses
import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..planning import Form, as_columns, formula_of, terms_of, whole
from ..support import PlanError, writing

_HEAD_BYTES = 1 << 16  # read to see a file's kind. A whole calibration is shorter.
VERSION = 3  # of the stored format
_VERSION_WITHOUT_PADDED_PER = 2
MEMORY = "memory"  # the name of the size that holds predicted bytes
_WORST_TIME_ERROR = 0.4  # at the median. Beyond it, the fit says less than the sizes do.


@dataclasses.dataclass(frozen=True)
class Calibration:
    """Peak memory and step time as functions of a batch. Pass it to a sampler as `calibration=`.

    One cap on predicted memory wastes less than a cap on each size, since it lets a batch trade
    one size for another.

    Attributes:
        names: of the sizes that were fitted.
        padded: a batch counts as `count ×` its longest sample.
        memory, seconds: coefficients: of "batch" (the constant), "samples", each size and its
            square, such as "atoms^2".
        memory_limit: in bytes.
        headroom: the share of the limit that a full batch is predicted to leave free.
        cap: on the sum of a batch's samples' predicted bytes.
        memory_error, time_error: the median relative error on batches that were not fitted.
        worst_memory_error, worst_time_error: the largest.
        probes: batches that were run.
        out_of_memory: how many of those ran out of memory.
        device: where they ran.
        gradients: the bytes of one copy of the gradients, which DDP and accumulation each add.
        ranks: of the job that calibrated.
        padded_per: the size that counts a sample's padded entries, if one does. The coefficients
            are then those of one entry.
    """

    names: tuple[str, ...]
    padded: bool
    memory: dict[str, float]
    seconds: dict[str, float]
    memory_limit: int
    headroom: float
    cap: int
    memory_error: float = 0.0
    worst_memory_error: float = 0.0
    time_error: float = 0.0
    worst_time_error: float = 0.0
    probes: int = 0
    out_of_memory: int = 0
    device: str = "cpu"
    gradients: int = 0
    ranks: int = 1
    padded_per: str | None = None

    @property
    def form(self) -> Form:
        """How the samples' bytes and seconds add up in a batch."""
        return Form(self.padded, self.padded_per)

    @property
    def max_total(self) -> dict[str, int]:
        """The cap, for the sizes that `sizes` returns, in the job that calibrated."""
        return self.max_total_for(self.ranks)

    def max_total_for(self, num_replicas: int, accumulation_steps: int = 1) -> dict[str, int]:
        """Return the cap, less room for DDP's buckets and for gradients that are added up."""
        reserved = 0
        if num_replicas > 1:
            reserved += self.gradients
        if accumulation_steps > 1:
            reserved += self.gradients
        if reserved >= self.cap:
            raise PlanError(
                f"Several ranks and accumulation each keep {self.gradients:,} bytes of gradients, "
                f"but a batch has only {self.cap:,}. Calibrate with a higher memory_limit."
            )
        return {MEMORY: self.cap - reserved}

    def sizes(self, sizes: Any) -> dict[str, NDArray[Any]]:
        """Return the sizes by name, and "memory": the bytes that a sample or entry should add."""
        columns = as_columns(sizes)
        if tuple(columns) != self.names:
            raise PlanError(
                f"The calibration is for the sizes {list(self.names)}, not {list(columns)}. "
                "Pass the same sizes, or calibrate again."
            )
        added = np.ceil(self._per_sample(self.memory, columns)).astype(np.int64)
        return {**columns, MEMORY: np.maximum(added, 1)}

    def cost(self, sizes: Mapping[str, Any]) -> NDArray[np.float64]:
        """Return a plan's `cost`: predicted seconds, or bytes where the time fit is no use."""
        grows = any(value for term, value in self.seconds.items() if term != "batch")
        trusted = grows and self.time_error <= _WORST_TIME_ERROR
        return self._per_sample(self.seconds if trusted else self.memory, sizes)

    def seconds_of(self, sizes: Mapping[str, Any]) -> NDArray[np.float64]:
        """Return the seconds that each sample is predicted to add, however good the fit is."""
        return self._per_sample(self.seconds, sizes)

    def predict(self, sizes: Any) -> tuple[int, float]:
        """Return the peak bytes and the seconds of a batch whose samples have these sizes."""
        columns = self.sizes(sizes)
        added = np.array([columns[MEMORY], self.seconds_of(columns)])
        memory, seconds = self.form.total(added, columns)
        return round(self.memory["batch"] + memory), float(self.seconds["batch"] + seconds)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Store it as JSON, for `Calibration.load`."""
        writing.check_replaceable(Path(path), "calibration", _is_calibration)
        with writing.replacing(Path(path)) as file:
            file.write(json.dumps(calibration_data(self), indent=1).encode() + b"\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Calibration":
        """Open what `save` stored."""
        try:
            data = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise _damaged(path, error) from error
        return calibration_from(data, path, cls)

    def __str__(self) -> str:
        return (
            f"A full batch is predicted to leave {self.headroom:.1%} of {self.memory_limit:,} "
            f"bytes free on {self.device}.\nbytes = {formula_of(self.memory)}\n"
            f"seconds = {formula_of(self.seconds)}\nThe terms are counted {self.form}.\n"
            "On batches that were not fitted, memory is off by "
            f"{self.memory_error:.1%} at the median and {self.worst_memory_error:.1%} at worst, "
            f"time by {self.time_error:.1%} and {self.worst_time_error:.1%}.\n"
            f"{self.probes} probes, of which {self.out_of_memory} ran out of memory."
        )

    def _per_sample(
        self, coefficients: dict[str, float], sizes: Mapping[str, Any]
    ) -> NDArray[np.float64]:
        """Return what each sample adds to a batch, by the coefficients of memory or of seconds."""
        terms = terms_of({name: sizes[name] for name in self.names})
        zeros = np.zeros_like(terms["samples"])
        return sum((coefficients[term] * values for term, values in terms.items()), zeros)


def bytes_alone(calibration: Calibration, sizes: Any) -> NDArray[Any]:
    """Return the bytes that each sample should add to an empty batch."""
    columns = calibration.sizes(sizes)
    if calibration.padded_per:  # the memory is then that of one row, such as one atom
        return np.asarray(columns[MEMORY] * columns[calibration.padded_per])
    return columns[MEMORY]


def as_calibration(given: Any) -> Calibration | None:
    """Return what the option `calibration` stands for: it may be the path of a saved one."""
    if isinstance(given, (str, os.PathLike)):
        return Calibration.load(given)
    if given is None or isinstance(given, Calibration):
        return given
    raise PlanError("calibration must be what calibrate() returns, or the path of a saved one.")


def with_limit(calibration: Calibration, memory_limit: int) -> Calibration:
    """Return the same calibration with its cap moved to suit another memory limit.

    A resumed run uses this in place of measuring again. A second fit would differ a little, and so
    would the samples' predicted bytes, and then the stored position would not fit the batches.
    """
    added_bytes = memory_limit - calibration.memory_limit
    cap = calibration.cap + int(added_bytes * (1 - calibration.headroom))
    if cap < 1:
        raise PlanError(f"A memory limit of {memory_limit:,} bytes holds no batch. Raise it.")
    return dataclasses.replace(calibration, memory_limit=memory_limit, cap=cap)


def calibration_data(calibration: Calibration) -> dict[str, Any]:
    """Return a calibration as JSON data, in the oldest format that can hold it."""
    data = {"kind": "calibration", "version": VERSION, **dataclasses.asdict(calibration)}
    if calibration.padded_per is None:
        del data["padded_per"]
        data["version"] = _VERSION_WITHOUT_PADDED_PER
    return data


def calibration_from(
    data: Any, source: object, kind: type[Calibration] = Calibration
) -> Calibration:
    """Check stored data, and make a calibration of it. `source` names it in a message."""
    try:
        fields = {**data}
        name, version = fields.pop("kind"), fields.pop("version")
        if name == "calibration" and version > VERSION:
            raise PlanError(f"{source} has the newer format {version}. Upgrade evenbatch.")
        calibration = kind(**{**fields, "names": tuple(fields["names"])})
        calibration.predict({name: [1] for name in calibration.names})  # fails if a term is missing
    except PlanError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(source, error) from error
    return calibration


def _damaged(source: object, error: Exception) -> PlanError:
    """Return the error for stored data that cannot be read as a calibration."""
    return PlanError(f"{source} is no whole calibration ({error!r}). Calibrate again.")


def warn_of_bad_time_fit(calibration: Calibration) -> None:
    """Warn if the fit of times is too poor to balance the ranks on."""
    if calibration.time_error > _WORST_TIME_ERROR:
        warnings.warn(
            f"The fit of step times is off by {calibration.time_error:.0%}, so ranks are balanced "
            "on predicted memory instead. Calibrate on an idle machine, give the size that time "
            "depends on, such as edges, or pass the sampler a cost.",
            stacklevel=3,
        )


def calibrated_arguments(
    calibration: Calibration, sizes: Any, options: dict[str, Any], ranks: int = 1
) -> tuple[Any, dict[str, Any]]:
    """Return a plan's sizes and options under a calibration. The user's own caps hold too."""
    caps = options.get("max_total") or {}
    if not isinstance(caps, Mapping):
        if len(calibration.names) > 1:
            raise PlanError(
                f"Say which of {list(calibration.names)} max_total caps: give a mapping."
            )
        caps = {calibration.names[0]: caps}
    padded = options.get("padded", calibration.padded)
    if padded != calibration.padded or options.get("pad_to_multiple_of"):
        raise PlanError(
            f"The calibration has padded={calibration.padded} and knows of no rounding. Remove "
            "padded and pad_to_multiple_of; round the sizes that you calibrate and plan with "
            "instead."
        )
    if options.get("padded_per") not in (None, calibration.padded_per):
        raise PlanError(
            f"The calibration has padded_per={calibration.padded_per!r}. Remove padded_per, or "
            f"calibrate again with padded_per={options['padded_per']!r}."
        )
    if options.get("cost") is None:
        warn_of_bad_time_fit(calibration)
    if options.get("shapes") is not None or options.get("rows") not in (None, 1):
        raise PlanError(
            "A calibration caps predicted bytes, but shapes and rows need a cap on the size. "
            "Remove calibration, and give max_total."
        )
    accumulation = whole("accumulation_steps", options.get("accumulation_steps", 1), 1)
    # Under these options, a step that exceeds the cap is cut into batches whose gradients add up.
    if options.get("global_batch_size") or (calibration.padded_per and options.get("window")):
        accumulation = 2  # any number above 1 reserves the same room
    memory_cap = calibration.max_total_for(ranks, accumulation)
    plan_options = {
        "cost": calibration.cost,  # unless `options` has the user's
        **options,
        "max_total": {**memory_cap, **caps},
        "padded": calibration.padded,
        "padded_per": calibration.padded_per,
    }
    return calibration.sizes(sizes), plan_options


def _is_calibration(path: Path) -> bool:
    """Return whether a file looks like a saved calibration, and so may be written over."""
    with path.open("rb") as file:
        return re.search(rb'"kind":\s*"calibration"', file.read(_HEAD_BYTES)) is not None

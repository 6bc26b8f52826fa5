"""Watch a trainer's epochs: log where the time went after each, and save the learnt cost.

An integration passes its training batches through an `EpochWatch`, which times them with the
`Recorder` of `evenbatch.watching`. The log ends with how to use the cost in that trainer.

A cost is a formula for a sample's time in terms of its sizes, fitted to the timed batches. A later
run can balance its ranks on it. An item is whatever a loader yields, and `describe` is a function
that returns the batches in an item, with their sizes.
"""

import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..planning import Form, Options
from ..support import own_rank
from ..watching import Describe, Recorder, batches_in, report_of

Usage = Callable[[str, dict[str, Any] | None], str]
"""Says how to use a saved cost in one trainer. It gets the file's path, and the options that were
found for it; or None in their place, if the batches are ours already."""


class EpochWatch:
    """Watches the epochs of one run, and saves the cost in `folder`.

    Attributes:
        options: those of the plan behind the training batches. None if the trainer makes them.
    """

    def __init__(
        self, folder: str | os.PathLike[str], usage: Usage, options: Options | None = None
    ) -> None:
        self.options = options
        self._recorder = Recorder()
        self._folder = Path(folder).absolute()
        self._usage = usage
        self._path: Path | None = None  # of the saved cost, which each epoch overwrites

    def watched(self, model: Any, items: Iterable[Any], describe: Describe) -> Iterator[Any]:
        """Yield an epoch's items, and time the model on each. Call `end_epoch` afterwards."""
        self._recorder.form = Form.of(self.options)  # whether the batches are padded
        return self._recorder.watched(model, items, describe)

    def epoch(
        self, model: Any, items: Iterable[Any], describe: Describe = batches_in
    ) -> Iterator[Any]:
        """Yield and time an epoch's items, and then report. For a loop that takes all of them."""
        yield from self.watched(model, items, describe)
        self.end_epoch()

    def end_epoch(self) -> None:
        """Log the report on the latest batches, and save its cost. All ranks must call this."""
        self._recorder.stop()
        report = report_of(self._recorder, self.options, in_trainer=True)
        if own_rank() > 0:
            return
        message = f"evenbatch: {report}"
        if report.cost:  # there is none without sizes, or if the fit is bad
            self._folder.mkdir(parents=True, exist_ok=True)
            self._path = self._path or self._free_path()
            report.cost.save(self._path)
            # A run that has our batches already keeps its options, and needs only the cost.
            suggested_options = None if self.options else report.options
            message += "\n" + self._usage(str(self._path), suggested_options)
        # As a warning, since most trainers hide the lower levels of the log.
        logging.getLogger("evenbatch").warning(message)

    def _free_path(self) -> Path:
        """Return an unused path for the cost, since this run may be planned with an earlier one."""
        endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        paths = (self._folder / f"evenbatch-cost{ending}.json" for ending in endings)
        return next(path for path in paths if not path.exists())


def usage_of_flags(path: str, options: dict[str, Any] | None) -> str:
    """Say how to use a cost in a command that has our flags."""
    if options is None:
        return f"To use the cost, add --cost {path}"
    return f"To use it, give --max-atoms as much as fits, --keep-batch-size and --cost {path}"


def usage_of_keys(path: str, options: dict[str, Any] | None) -> str:
    """Say how to use a cost in a config."""
    if options is None:
        return f"To use the cost, add this beside the cap:  cost: {path}"
    return f"To use it, take our dataloader, with keep_batch_size: true, a cap, and  cost: {path}"


def usage_of_options(path: str, options: dict[str, Any] | None) -> str:
    """Say how to use a cost in a sampler."""
    arguments = {**(options or {}), "cost": path}
    listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return f"To use it, give our sampler {listed}"


def atoms_and_edges_in(
    structure_of_atom: torch.Tensor, sender_of_edge: torch.Tensor, num_structures: int
) -> dict[str, Any]:
    """Return the atoms and the edges of each structure in a collated batch of graphs."""

    def counted(structures: torch.Tensor) -> torch.Tensor:  # `bincount` would wait for the device
        ones = torch.ones_like(structures)
        return structures.new_zeros(num_structures).index_add_(0, structures, ones)

    structure_of_edge = structure_of_atom[sender_of_edge]
    return {"atoms": counted(structure_of_atom), "edges": counted(structure_of_edge)}

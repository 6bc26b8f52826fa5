"""The watch inside a trainer: after each epoch it logs the report, and saves the cost."""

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
        options: those of the training batches, if they are ours.
    """

    def __init__(
        self, folder: str | os.PathLike[str], usage: Usage, options: Options | None = None
    ) -> None:
        self._recorder, self._folder, self._usage = Recorder(), Path(folder).absolute(), usage
        self.options = options
        self._path: Path | None = None

    def watched(self, model: Any, items: Iterable[Any], describe: Describe) -> Iterator[Any]:
        """Yield the items of an epoch. Call `end_epoch` after it."""
        self._recorder.form = Form.of(self.options)
        return self._recorder.watched(model, items, describe)

    def epoch(
        self, model: Any, items: Iterable[Any], describe: Describe = batches_in
    ) -> Iterator[Any]:
        """Yield the items of an epoch and then end it, for a loop that takes all of them."""
        yield from self.watched(model, items, describe)
        self.end_epoch()

    def end_epoch(self) -> None:
        """Log the report on the latest batches, and save its cost. All ranks must call this."""
        self._recorder.stop()
        report = report_of(self._recorder, self.options, in_trainer=True)
        if own_rank(None) > 0:
            return
        message = f"evenbatch: {report}"
        if report.cost:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._path = self._path or self._free_path()
            report.cost.save(self._path)
            message += f"\n{self._usage(str(self._path), None if self.options else report.options)}"
        # As a warning, since most trainers show nothing less.
        logging.getLogger("evenbatch").warning(message)

    def _free_path(self) -> Path:
        """Return a new file's path. An earlier run's cost may be what this one is planned with."""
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
    arguments = (options or {}) | {"cost": path}
    return "To use it, give our sampler " + ", ".join(f"{n}={v!r}" for n, v in arguments.items())


def atoms_and_edges_in(owners: Any, senders: Any, structures: int) -> dict[str, Any]:
    """Count by structure, from each atom's structure and from each edge's first atom."""

    def counted(labels: Any) -> Any:  # `bincount` would wait for the device
        return labels.new_zeros(structures).index_add_(0, labels, torch.ones_like(labels))

    return {"atoms": counted(owners), "edges": counted(owners[senders])}

"""`mace_eval_configs` on full batches, which writes its file as it goes.

MACE's `eval_configs.run` loads a model, reads a file, labels it and writes it. Here it is called
once for each batch, with the loading, the reading and the writing replaced. So every output and
every flag is MACE's own.
"""

import argparse
import importlib
import itertools
import os
import sys
from typing import Any

import torch

from ...calibration import Calibration
from ...inference import predict
from ...planning import Form
from ...sizes import ATOMS_AND_EDGES, StructureMeasure
from ...support import PlanError
from .. import _limits
from .._patching import Hook, check_trainer, replaced, wrapped

_COMMAND = "mace.cli.eval_configs"
_HOOKS = [
    Hook(f"{_COMMAND}:parse_args"),
    Hook(f"{_COMMAND}:run", ("args",)),
    Hook(f"{_COMMAND}:get_model_output", ("model",)),
]
_MEASURED = 1000  # structures from the start of the file, on which the model's memory is measured


def label(arguments: list[str]) -> None:
    """Run `mace_eval_configs` with evenbatch's flags among its own."""
    parser = argparse.ArgumentParser(
        "python -m evenbatch.integrations.mace eval",
        description="Label structures with MACE. Other arguments are mace_eval_configs'.",
        allow_abbrev=False,
    )
    _limits.add_flags(parser, trains=False)
    flags, mace_arguments = parser.parse_known_args(arguments)
    if not (limits := _limits.limits_from(parser, flags)):
        parser.error("give --max-atoms, --max-edges or --memory-limit")
    check_trainer("mace-torch", _HOOKS)
    sys.argv[1:] = mace_arguments  # MACE's parser reads them from there
    options = importlib.import_module(_COMMAND).parse_args()
    paths = options.configs, options.output
    if all(map(os.path.exists, paths)) and os.path.samefile(*paths):
        parser.error("--output is written while --configs is still read. Name another file.")
    try:
        _label_file(options, limits)
    except PlanError as error:
        parser.exit(1, f"evenbatch: {error}\n")


def _label_file(options: argparse.Namespace, limits: _limits.Limits) -> None:
    files = importlib.import_module("ase.io")
    structures = files.iread(options.configs, index=":")
    head = list(itertools.islice(structures, _MEASURED if limits.memory_limit else 1))
    if not head:
        raise PlanError(f"{options.configs} holds no structure. Name a file that does.")
    labeller = _Labeller(options, head[0])
    calibration = labeller.calibrated(head, limits.memory_limit) if limits.memory_limit else None
    labelled = predict(
        labeller.label,
        itertools.chain(head, structures),
        measure=labeller.sizes_of if calibration or limits.max_edges else _atoms_of,
        max_total=limits.caps(Form()) or None,
        calibration=calibration,
        oversize="alone",
        by="samples",
    )
    # Writing empties an earlier output, so it begins only once there is a result.
    first = next(labelled)
    files.write(options.output, itertools.chain([first], labelled), format="extxyz")


def _atoms_of(structure: Any) -> dict[str, int]:
    return {"atoms": len(structure)}


class _Labeller:
    """Calls MACE's command on structures that are in memory.

    The first call is on `first` alone. There MACE loads and converts the model, which is kept.
    """

    _model: Any

    def __init__(self, options: argparse.Namespace, first: Any) -> None:
        self._command, self._options = importlib.import_module(_COMMAND), options
        with wrapped(self._command, "get_model_output", self._keep_model):
            self._run([first])
        options.enable_cueq = False  # the model that is kept has been converted
        self.sizes_of: Any = StructureMeasure.of(ATOMS_AND_EDGES, float(self._model.r_max))

    def _keep_model(self, stock: Any, model: Any, *arguments: Any, **options: Any) -> Any:
        self._model = model
        return stock(model, *arguments, **options)

    def label(self, structures: list[Any]) -> list[Any]:
        """Return the structures with MACE's labels, from one call of the model."""
        with replaced(torch, load=lambda *_, **__: self._model):
            return self._run(structures)

    def _run(self, structures: list[Any]) -> list[Any]:
        written: list[Any] = []
        self._options.batch_size = len(structures)
        with replaced(
            importlib.import_module("ase.io"),
            read=lambda *_, **__: structures,
            write=lambda _, images, **__: written.extend(images),
        ):
            self._command.run(self._options)
        return written

    def calibrated(self, structures: list[Any], memory_limit: int) -> Calibration:
        """Measure the memory that labelling needs, on batches of these structures."""
        each = [*map(self.sizes_of, structures)]
        sizes = {name: [own[name] for own in each] for name in each[0]}

        def forward(batch: list[Any]) -> list[Any]:
            self.label(batch)
            return []  # there is no backward pass to measure

        return _limits.calibrated(
            self._model, forward, structures, list, sizes, memory_limit, trains=False
        )

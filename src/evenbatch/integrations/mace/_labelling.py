"""`mace_eval_configs` on full batches, which writes its file as it goes.

MACE's `eval_configs.run` loads a model, reads a file, labels it and writes it. Here it is called
once for each batch, with the loading, the reading and the writing replaced. So every output and
every flag is MACE's own.

Words used here:
- To label a structure is to add the model's predictions to it, such as its energy and forces.
- A calibration is a model's measured memory and time, as formulas in the sizes of a batch.
- `stock` is the library's own function, which a stand-in gets as its first argument.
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
from .._patching import Hook, Stock, check_trainer, replaced, wrapped

_COMMAND = "mace.cli.eval_configs"
_HOOKS = [
    Hook(f"{_COMMAND}:parse_args"),
    Hook(f"{_COMMAND}:run", ("args",)),
    Hook(f"{_COMMAND}:get_model_output", ("model",)),
]
_STRUCTURES_TO_MEASURE = 1000  # the model's memory is measured on so many, from the file's start


def label(arguments: list[str]) -> None:
    """Run `mace_eval_configs` with evenbatch's flags among its own."""
    parser = argparse.ArgumentParser(
        "python -m evenbatch.integrations.mace eval",
        description="Label structures with MACE. Other arguments are mace_eval_configs'.",
        allow_abbrev=False,
    )
    _limits.add_flags(parser, trains=False)
    flags, mace_arguments = parser.parse_known_args(arguments)
    limits = _limits.limits_from(parser, flags)
    if not limits:
        parser.error("give --max-atoms, --max-edges or --memory-limit")
    check_trainer("mace-torch", _HOOKS)
    sys.argv[1:] = mace_arguments  # MACE's parser reads them from there
    options = importlib.import_module(_COMMAND).parse_args()
    paths = options.configs, options.output
    overwrites_input = all(map(os.path.exists, paths)) and os.path.samefile(*paths)
    if overwrites_input:
        parser.error("--output is written while --configs is still read. Name another file.")
    try:
        _label_file(options, limits)
    except PlanError as error:
        parser.exit(1, f"evenbatch: {error}\n")


def _label_file(options: argparse.Namespace, limits: _limits.Limits) -> None:
    """Label the structures of `options.configs` in batches, and write them to `options.output`."""
    ase_io = importlib.import_module("ase.io")
    structures = ase_io.iread(options.configs, index=":")
    # The first structure is needed to load the model, and more of them to measure its memory.
    head_length = _STRUCTURES_TO_MEASURE if limits.memory_limit else 1
    head = list(itertools.islice(structures, head_length))
    if not head:
        raise PlanError(f"{options.configs} holds no structure. Name a file that does.")
    labeller = _Labeller(options, head[0])
    calibration = None
    if limits.memory_limit:
        calibration = labeller.calibrated(head, limits.memory_limit)
    needs_edges = calibration or limits.max_edges
    # `predict` batches the structures within the limits, and yields the results in their order.
    labelled = predict(
        labeller.label,
        itertools.chain(head, structures),
        measure=labeller.sizes_of if needs_edges else _atoms_of,
        max_total=limits.caps(Form(padded=False)) or None,
        calibration=calibration,
        oversize="alone",  # a structure above a limit gets a batch to itself
        by="samples",  # `label` returns one result for each structure
    )
    # Writing empties an earlier output, so it begins only once there is a result.
    first = next(labelled)
    ase_io.write(options.output, itertools.chain([first], labelled), format="extxyz")


def _atoms_of(structure: Any) -> dict[str, int]:
    return {"atoms": len(structure)}


class _Labeller:
    """Calls MACE's command on structures that are in memory.

    The first call is on `first` alone. There MACE loads and converts the model, which is kept.
    """

    _model: Any

    def __init__(self, options: argparse.Namespace, first: Any) -> None:
        self._command = importlib.import_module(_COMMAND)
        self._options = options
        with wrapped(self._command, "get_model_output", self._keep_model):
            self._run([first])
        options.enable_cueq = False  # the model that is kept has been converted
        self.sizes_of: Any = StructureMeasure.of(ATOMS_AND_EDGES, float(self._model.r_max))

    def _keep_model(self, stock: Stock, model: Any, *arguments: Any, **options: Any) -> Any:
        """Stand in for MACE's `get_model_output`, and keep the model that it is given."""
        self._model = model
        return stock(model, *arguments, **options)

    def label(self, structures: list[Any]) -> list[Any]:
        """Return the structures with MACE's labels, from one call of the model."""
        # MACE's `run` would load the model from its file again.
        with replaced(torch, load=lambda *_, **__: self._model):
            return self._run(structures)

    def _run(self, structures: list[Any]) -> list[Any]:
        """Run MACE's command on these structures as one batch, and return what it would write."""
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
        rows = [self.sizes_of(structure) for structure in structures]
        sizes = {name: [row[name] for row in rows] for name in rows[0]}

        def forward(batch: list[Any]) -> list[Any]:
            self.label(batch)
            return []  # there is no backward pass to measure

        # MACE's command collates for itself, so a batch is a plain `list` of structures.
        return _limits.calibrated(
            self._model, forward, structures, list, sizes, memory_limit, trains=False
        )

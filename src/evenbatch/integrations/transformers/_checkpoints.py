"""Read and write the files that we add to the Trainer's checkpoints.

`_resuming` decides when. `docs/formats.md` describes the files.

- position: the state of a sampler or a stream, which says where in the data a run goes on.
"""

import dataclasses
import enum
import json
import pickle
import sys
import types
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import TRAINER_STATE_NAME

from ...calibration import Calibration
from ...support import PlanError

_PLAN_FILE = "evenbatch.json"
_CALIBRATION_FILE = "evenbatch-calibration.json"
_STREAM_FILE = "evenbatch-stream.pt"  # a source's state need not be JSON
_RUN_FILE = "evenbatch-run.json"
_RUN_KIND = "trainer run"
_RUN_VERSION = 1


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """What a run began with, and keeps through its restarts.

    Attributes:
        began_before_0_4: its batches follow the defaults of earlier releases. Those counted no
            padding unless asked to, and no virtual tokens, and might guess a column.
        schedule_epoch_steps: the steps that an epoch had when the learning rate's schedule was
            made, if a restart has changed them since.
    """

    began_before_0_4: bool = False
    schedule_epoch_steps: int | None = None


class Checkpoint:
    """A checkpoint's folder. It may be ours, or the stock Trainer's."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)

    def progress(self) -> tuple[int, float]:
        """Return the optimiser steps and the epochs that were done, by the Trainer's own count."""
        state = json.loads((self.folder / TRAINER_STATE_NAME).read_text())
        return state["global_step"], state["epoch"] or 0.0

    @property
    def is_ours(self) -> bool:
        """Whether `EvenBatchTrainer` wrote it, so that it has a position in the data."""
        return any((self.folder / name).is_file() for name in (_PLAN_FILE, _STREAM_FILE))

    def position(self, of_stream: bool) -> Any:
        """Return the stored state of a stream or of a sampler, or None if the folder has none."""
        path = self.folder / (_STREAM_FILE if of_stream else _PLAN_FILE)
        if not path.is_file():
            return None
        if of_stream:
            return torch.load(path, "cpu", pickle_module=_DATA_PICKLE, weights_only=False)
        return json.loads(path.read_text())

    def calibration(self) -> Calibration | None:
        """Return what was measured of the model under `memory_limit`, if anything was."""
        path = self.folder / _CALIBRATION_FILE
        return Calibration.load(path) if path.is_file() else None

    def run_record(self) -> RunRecord:
        """Return what the checkpoint's run began with."""
        path = self.folder / _RUN_FILE
        if not path.is_file():  # releases before 0.4 stored a position, and no record
            return RunRecord(began_before_0_4=self.is_ours)
        try:
            data = json.loads(path.read_text())
            if data["version"] <= _RUN_VERSION:
                return RunRecord(data["began_before_0_4"], data["schedule_epoch_steps"])
        except (ValueError, KeyError, TypeError) as error:
            raise PlanError(f"{path} is damaged ({error!r}). Use an earlier checkpoint.") from error
        raise PlanError(f"{path} has the newer format {data['version']}. Upgrade evenbatch.")

    def save(
        self, record: RunRecord, position: Any, of_stream: bool, calibration: Calibration | None
    ) -> None:
        """Write our files. The record comes first, since a position without one is an old run's."""
        self.folder.mkdir(parents=True, exist_ok=True)
        data = {"kind": _RUN_KIND, "version": _RUN_VERSION, **dataclasses.asdict(record)}
        (self.folder / _RUN_FILE).write_text(json.dumps(data))
        if of_stream:
            torch.save(position, self.folder / _STREAM_FILE)
        else:
            (self.folder / _PLAN_FILE).write_text(json.dumps(position))
        if calibration:
            calibration.save(self.folder / _CALIBRATION_FILE)


# What a source's state may be built from, by module. A checkpoint may come from a stranger, and a
# pickle can name any function at all.
_SAFE_NAMES = {
    "builtins": "set frozenset bytes bytearray complex range slice int float str list dict tuple "
    "bool object",
    "_codecs": "encode",
    "copyreg": "_reconstructor",
    "collections": "OrderedDict defaultdict deque Counter",
    "datetime": "date time datetime timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "pathlib": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "random": "Random",
    "types": "SimpleNamespace",
    "uuid": "UUID",
    "numpy": "dtype ndarray scalar _reconstruct _frombuffer __generator_ctor __randomstate_ctor "
    "__bit_generator_ctor __pyx_unpickle_SeedSequence SeedSequence MT19937 PCG64 PCG64DXSM Philox "
    "SFC64",
    "torch": "Size device Generator _rebuild_tensor_v2 _rebuild_tensor_v3",
}


class _DataUnpickler(pickle.Unpickler):
    """Loads plain data, classes that only hold data, and what the user has told torch is safe."""

    def find_class(self, module: str, name: str) -> Any:
        """Return a class or function that a pickle names, or raise `PlanError` if it is unsafe."""
        # Under torch's protocol, Python's own names are written as they were in Python 2.
        package = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module)
        current_name = {"xrange": "range", "long": "int", "unicode": "str"}.get(name, name)
        if current_name in _SAFE_NAMES.get(package.partition(".")[0], "").split():
            return super().find_class(module, name)
        # Nothing is imported here, since an import runs code too.
        named = getattr(sys.modules.get(module), name, None)
        trusted: list[Any] = []
        if hasattr(torch.serialization, "get_safe_globals"):  # from torch 2.4
            trusted = torch.serialization.get_safe_globals()
        if _is_plain_data_class(named) or any(named is each for each in trusted):
            return named
        raise PlanError(
            f"The stream's state in this checkpoint holds a {module}.{name}, which could run code "
            "as it is loaded. If you trust the checkpoint, first call "
            f"torch.serialization.add_safe_globals([{name}])."
        )


def _is_plain_data_class(value: Any) -> bool:
    """Return whether a value is a dataclass, a named tuple's class or an enumeration."""
    if not isinstance(value, type):
        return False
    is_named_tuple = issubclass(value, tuple) and hasattr(value, "_fields")
    return is_named_tuple or dataclasses.is_dataclass(value) or issubclass(value, enum.Enum)


# What `torch.load` takes as `pickle_module`, in place of `pickle`.
_DATA_PICKLE = types.SimpleNamespace(__name__="data pickle", Unpickler=_DataUnpickler)

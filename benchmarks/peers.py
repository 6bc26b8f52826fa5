"""The real samplers of other projects, loaded by path so that their packages need not import."""

import functools
import importlib.util
import logging
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np

FOLDER = Path(os.environ.get("EVENBATCH_PEERS", Path(__file__).parent.parent / ".peers"))
PINNED = ["fairchem-core==2.24.0", "metatrain==2026.4.1", "lhotse==1.33.0", "trl==1.20.0"]
PINNED += ["jraph==0.0.6.dev0"]
PINNED += ["audioread", "cytoolz", "intervaltree", "soundfile", "tabulate", "toolz"]  # for lhotse


class Atoms:
    """A dataset that only knows its sizes, and gives them in the way each peer reads fastest."""

    def __init__(self, sizes: np.ndarray) -> None:
        self.sizes = sizes

    def __len__(self) -> int:
        return len(self.sizes)

    def get_metadata(self, name: str, indices: list[int]) -> np.ndarray:
        return self.sizes[indices]

    def get_all_atom_counts(self) -> np.ndarray:
        return self.sizes


@functools.cache
def _load(path: Path, *stand_ins: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"peer_{path.stem}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    fakes = {name: mock.MagicMock(**{"gp_utils.initialized": lambda: False}) for name in stand_ins}
    sys.modules.update({**fakes, spec.name: module})
    spec.loader.exec_module(module)
    logging.getLogger(spec.name).setLevel(logging.ERROR)
    return module


def _installed(relative: str) -> Path:
    if not (FOLDER / relative).exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", str(FOLDER), *PINNED], check=True)
    return FOLDER / relative


def imported(module: str) -> ModuleType:
    """A module of a peer whose package does import."""
    _installed(module.partition(".")[0])
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    return importlib.import_module(module)


def _fairchem(relative: str) -> ModuleType:
    packages = ["fairchem", "fairchem.core", "fairchem.core.common", "fairchem.core.datasets"]
    path = _installed(f"fairchem/core/{relative}")
    return _load(path, *packages, "fairchem.core.datasets.base_dataset")


def fairchem(sizes: np.ndarray, cap: int, ranks: int, rank: int, **options: Any) -> Any:
    module = _fairchem("datasets/samplers/max_atom_distributed_sampler.py")
    return module.MaxAtomDistributedBatchSampler(Atoms(sizes), cap, ranks, rank, 0, **options)


def fairchem_split(sizes: np.ndarray, parts: int) -> list[list[int]]:
    """The partition that fairchem's BalancedBatchSampler applies to each gathered step."""
    split: list[list[int]] = _fairchem("common/data_parallel.py")._balanced_partition(sizes, parts)
    return split


def metatrain(sizes: np.ndarray, cap: int, ranks: int, rank: int, **options: Any) -> Any:
    module = _load(_installed("metatrain/utils/data/samplers.py"))
    return module.MaxAtomDistributedBatchSampler(Atoms(sizes), cap, ranks, rank, **options)


def multipack(folder: Path, sizes: np.ndarray, cap: int, ranks: int, rank: int) -> Any:
    module = _load(folder / "multipack_sampler_linear.py")
    return module.MultipackDistributedBatchSampler_LinearAttention(cap, sizes, ranks, rank)


def graphnet(checkout: Path) -> ModuleType:
    quiet = ModuleType("graphnet.utilities.logging")
    vars(quiet)["Logger"] = type("Logger", (), {"info": lambda *_: None})
    sys.modules[quiet.__name__] = quiet
    path = checkout / "src/graphnet/data/dataset/samplers.py"
    return _load(path, "graphnet", "graphnet.data", "graphnet.data.dataset", "graphnet.utilities")


def length_grouped(sizes: np.ndarray, batch: int) -> list[np.ndarray] | None:
    """Hugging Face's LengthGroupedSampler, if transformers is installed."""
    if importlib.util.find_spec("transformers") is None:
        return None
    import torch
    from transformers.trainer_pt_utils import LengthGroupedSampler

    generator = torch.Generator().manual_seed(0)
    order = list(LengthGroupedSampler(batch, lengths=sizes.tolist(), generator=generator))
    return cut(np.array(order), batch)


def buckets(sizes: np.ndarray, batch: int, seed: int = 0) -> list[np.ndarray]:
    """GraphNeT's rule, buckets 16 wide, at its best: leftovers are joined in order of length."""
    random = np.random.RandomState(seed)
    order = random.permutation(len(sizes))
    bucket = np.maximum(sizes[order] // 16, 1)
    batches, leftovers = [], []
    for members in (order[bucket == number] for number in np.unique(bucket)):
        whole = len(members) // batch * batch
        batches += cut(members[:whole], batch) if whole else []
        leftovers.append(members[whole:])
    batches += [rest for rest in cut(np.concatenate(leftovers), batch) if len(rest)]
    return [batches[i] for i in random.permutation(len(batches))]


def cut(order: np.ndarray, batch: int) -> list[np.ndarray]:
    return np.split(order, range(batch, len(order), batch))

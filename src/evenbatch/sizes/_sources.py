"""From a path, a folder, a glob or a list to files, in the order of their samples."""

import glob
import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import PlanError
from . import _registry
from ._format import Format

# What lies beside data without being more of it, from the least likely to hold sizes.
_SIDECARS = [
    re.compile(pattern, re.I)
    for pattern in (
        r"(readme|licen[cs]e).*|(dataset_info|dataset_dict|state|statistics)\.json",
        r".*\.(txt|json)",
        r"metadata\.npz|cache-\w+\.arrow",
    )
]


class Item(NamedTuple):
    """A file, or a folder that is one dataset."""

    path: Path
    format: Format


def paths_in(source: Any) -> list[Path]:
    entries = [source] if isinstance(source, (str, os.PathLike)) else source
    try:
        paths = [Path(entry).expanduser() for entry in entries]
    except TypeError:
        paths = []
    if not paths:
        raise PlanError(f"Give a path, a folder, a glob or a list of them, not {source!r:.60}.")
    return paths


def items_in(paths: list[Path], format_name: str | None) -> list[Item]:
    forced = None if format_name is None else _registry.named(format_name)
    groups = [(path, _expand(path, forced)) for path in paths]
    if all(item.format.sorts_lists for _, items in groups for item in items):
        groups.sort(key=lambda group: str(group[0]))
    return [item for _, items in groups for item in items]


def _expand(path: Path, forced: Format | None) -> list[Item]:
    if path.is_file():
        return [Item(path, forced or _registry.of_file(path))]
    if path.is_dir():
        dataset = forced if forced and not forced.suffixes else _registry.of_folder(path)
        if dataset and forced in (None, dataset):
            return [Item(path, dataset)]
        found = [Path(name) for name in glob.glob(os.path.join(glob.escape(str(path)), "*"))]
    else:
        found = [Path(name) for name in glob.glob(str(path), recursive=True)]
        if not found:
            raise PlanError(f"{path} does not exist, and matches no file. Check the path.")

    files = [entry for entry in found if not entry.is_dir() and _registry.by_suffix(entry)]
    if forced:
        own = [file for file in files if forced in _registry.by_suffix(file)]
        files = own or [entry for entry in found if entry.is_file() and not path.is_dir()]
    folders = sorted((entry for entry in found if entry.is_dir()), key=str)
    for sidecar in _SIDECARS:
        data = [file for file in files if not sidecar.fullmatch(file.name)]
        files = data if data or sidecar is _SIDECARS[0] else files
    if files:
        items = [Item(file, forced or _registry.of_file(file)) for file in sorted(files, key=str)]
    else:
        items = [item for folder in folders for item in _expand(folder, forced)]

    names = sorted({item.format.name for item in items})
    if len(names) != 1:
        holds = f"files of several formats, {names}" if names else "no file of a known format"
        raise PlanError(
            f"{path} holds {holds}. Use a narrower glob, a list, or format= (--format)."
        )
    if names == ["mace-hdf5"] and path.is_dir() and files != sorted(files, key=str):
        warnings.warn(
            f"The files in {path} are read in sorted order, but MACE joins them as glob lists "
            "them, which differs here. Give both the same list of files.",
            stacklevel=2,
        )
    return items

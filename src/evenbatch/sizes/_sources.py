"""From a path, a folder, a glob or a list to files, in the order of their samples."""

import glob
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from ..support import PlanError
from . import _registry
from ._format import Format
from .formats._json import has_like_records

ORDERS = ("given", "natural", "fairchem")
# What lies beside data without being more of it, from the least likely to hold sizes.
_SIDECARS = [
    re.compile(pattern, re.I)
    for pattern in (
        r"(readme|licen[cs]e).*|(dataset_infos?|dataset_dict|state|statistics|config)\.json",
        r".*\.(txt|json)",
        r"metadata\.npz|cache-\w+\.arrow|utt2dur",
    )
]
_SPLITS = {
    name: re.compile(rf"(^|[-._ /0-9])({words})($|[-._ /0-9])", re.I)
    for name, words in [
        ("train", "train|training"),
        ("validation", "validation|valid|val|dev"),
        ("test", "test|testing|eval|evaluation"),
    ]
}


class Item(NamedTuple):
    """A file, or a folder that is one dataset."""

    path: Path
    format: Format


def names_in(source: Any) -> list[str]:
    """The entries of a source as they were written, which is what fairchem sorts."""
    entries = [source] if isinstance(source, (str, os.PathLike)) else source
    try:
        names = [os.path.expanduser(entry) for entry in entries]
    except TypeError:
        names = []
    if not names or not all(isinstance(name, str) for name in names):
        raise PlanError(f"Give a path, a folder, a glob or a list of them, not {source!r:.60}.")
    return names


def items_in(names: list[str], format_name: str | None, order: str | None = None) -> list[Item]:
    if order not in (None, *ORDERS):
        raise PlanError(f"order must be one of {list(ORDERS)}, not {order!r}.")
    forced = None if format_name is None else _registry.named(format_name)
    groups = [(name, _in_order(Path(name), _expand(Path(name), forced), order)) for name in names]
    formats = {item.format for _, items in groups for item in items}
    if order == "fairchem" or (order is None and all(form.sorts_lists for form in formats)):
        groups.sort(key=lambda group: group[0])
    elif (
        order is None
        and names != sorted(names)
        and {f.name for f in formats} <= {"ase-db", "aselmdb"}
    ):
        _warn(
            f"The files are read as listed, but fairchem would sort them, with {min(names)} first. "
            "Pass order='fairchem' or order='given' (--order) to say which your dataset does."
        )
    return [item for _, items in groups for item in items]


def _in_order(path: Path, items: list[Item], order: str | None) -> list[Item]:
    """A folder's or glob's items. They come sorted as text, as most libraries have them."""
    if len(items) < 2:
        return items
    natural = sorted(items, key=lambda item: _numbers_apart(str(item.path)))
    if order is None and natural != items and not items[0].format.sorts_lists:
        first, second = next((a, b) for a, b in zip(items, natural, strict=True) if a != b)
        _warn(
            f"The files of {path} are read in the order of their names as text, as pyarrow and "
            f"datasets do, so {first.path.name} comes before {second.path.name}. Pass "
            "order='given' (--order) if your dataset does so too, or order='natural' if it goes "
            "by their numbers."
        )
    root = os.path.commonpath([item.path for item in items])
    inside = [os.path.relpath(item.path, root).replace(os.sep, "/") for item in items]
    splits = [name for name, words in _SPLITS.items() if any(map(words.search, inside))]
    if (path / "dataset_dict.json").is_file():
        splits = sorted({name.partition("/")[0] for name in inside if "/" in name})
    if len(splits) > 1:
        _warn(
            f"{path} holds the splits {splits}, which are all read, starting with {inside[0]}. "
            "Give the folder or a glob of one split, or a list of those that you mean."
        )
    return natural if order == "natural" else items


def _numbers_apart(name: str) -> list[Any]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]


def _expand(path: Path, forced: Format | None) -> list[Item]:
    if path.is_file():
        return [Item(path, forced or _registry.of_file(path))]
    if path.is_dir():
        dataset = forced if forced and not forced.suffixes else _registry.of_folder(path)
        if dataset and forced in (None, dataset):
            return [Item(path, dataset)]
        if shards := _saved_shards(path):
            return [item for shard in shards for item in _expand(shard, forced)]
        found = _entries(path)
    else:
        found = [Path(name) for name in glob.glob(str(path), recursive=True)]
        if not found:
            raise PlanError(f"{path} does not exist, and matches no file. Check the path.")

    files = _data_files(found, forced, path.is_dir())
    folders = sorted((entry for entry in found if entry.is_dir()), key=str)
    items = [Item(file, forced or _registry.of_file(file)) for file in sorted(files, key=str)]
    if not items:
        filled = [folder for folder in folders if not folder.name.startswith("_")] or folders
        items = [item for folder in filled for item in _expand(folder, forced)]
        folders = [folder for folder in folders if folder not in filled]
    names = sorted({item.format.name for item in items})
    if len(names) != 1:
        holds = f"files of several formats, {names}" if names else "no file of a known format"
        raise PlanError(
            f"{path} holds {holds}. Use a narrower glob, a list, or format= (--format)."
        )
    if names == ["mace-hdf5"] and path.is_dir() and files != sorted(files, key=str):
        _warn(
            f"The files in {path} are read in sorted order, but MACE joins them as glob lists "
            "them, which differs here. Give both the same list of files."
        )
    return _with_subfolders(path, items, folders) if path.is_dir() else items


def _entries(folder: Path, pattern: str = "*") -> list[Path]:
    found = glob.glob(os.path.join(glob.escape(str(folder)), pattern), recursive=True)
    return [Path(name) for name in found]


def _data_files(found: list[Path], forced: Format | None, of_folder: bool) -> list[Path]:
    files = [entry for entry in found if not entry.is_dir() and _registry.by_suffix(entry)]
    if forced:
        own = [file for file in files if forced in _registry.by_suffix(file)]
        files = own or [entry for entry in found if entry.is_file() and not of_folder]
    for sidecar in _SIDECARS:
        data = [file for file in files if not sidecar.fullmatch(file.name)]
        if sidecar is _SIDECARS[1] and data:  # .json shards beside .jsonl ones
            data += [f for f in files if sidecar.fullmatch(f.name) and has_like_records(f, data[0])]
        files = data if data or sidecar is _SIDECARS[0] else files
    return files


def _with_subfolders(path: Path, items: list[Item], folders: list[Path]) -> list[Item]:
    """Tables take in their subfolders, but for names with a leading "_", as pyarrow does."""
    form, suffixes = items[0].format, {item.path.suffix for item in items}
    below = [file for folder in folders for file in _entries(folder, "**") if file.is_file()]
    files = [item.path for item in items] + [
        file for file in _data_files(below, None, True) if file.suffix in suffixes
    ]
    if form.is_table:
        kept = [f for f in files if not any(p.startswith("_") for p in f.relative_to(path).parts)]
    else:
        kept = [item.path for item in items]
    if skipped := sorted(set(files) - set(kept or files)):
        _warn(
            f"{len(skipped):,} files in {path} are not read, such as {skipped[0]}, though some "
            "libraries would read them. Give a glob or a list of the files that you mean."
        )
    if not form.is_table:
        return items
    return [Item(file, form) for file in sorted(kept or files, key=str)]


def _saved_shards(folder: Path) -> list[Path]:
    """Those that `datasets.save_to_disk` lists. An earlier save may have left others."""
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / entry["filename"] for entry in state["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)

"""Turn a path, a folder, a glob or a list into files, in the order of their samples.

`read_sizes` begins here. The order must be that of the user's dataset class, or every size would
belong to another sample, so this module warns wherever libraries disagree on it.

Words used here:
- source: what the user gave: a path, a folder, a glob, or a list of those.
- format: the reader of one kind of file. Its `sorts_lists` says that the format's own dataset class
  sorts a list of files, and its `is_table` that its libraries also read subfolders.
- forced: the format that the user named with `format=`, if any.
- shard: one of several files that together hold a dataset.
"""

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
# Files that lie beside data without being more of it. The first kind is never read from a folder,
# and each of the others only if no likelier file is there.
_DOCUMENTATION = re.compile(
    r"(readme|licen[cs]e).*|(dataset_infos?|dataset_dict|state|statistics|config)\.json", re.I
)
_LOOSE_TEXT = re.compile(r".*\.(txt|json)", re.I)
_DERIVED = re.compile(r"metadata\.npz|cache-\w+\.arrow|utt2dur", re.I)
# The words in a path that tell a dataset's splits apart.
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
    """Return a source as a list of strings. They stay as written, since fairchem sorts them so."""
    entries = [source] if isinstance(source, (str, os.PathLike)) else source
    try:
        names = [os.path.expanduser(entry) for entry in entries]
    except TypeError:
        names = []
    if not names or not all(isinstance(name, str) for name in names):
        raise PlanError(f"Give a path, a folder, a glob or a list of them, not {source!r:.60}.")
    return names


def items_in(names: list[str], format_name: str | None, order: str | None = None) -> list[Item]:
    """Return the files that these paths, folders or globs stand for, each with its format.

    `order` is that of `read_sizes`. The list is sorted by name for "fairchem", or by default if the
    format's own dataset class sorts it. Otherwise it keeps its order, with a warning if no order
    was given and fairchem might read the same files in another.
    """
    if order not in (None, *ORDERS):
        raise PlanError(f"order must be one of {list(ORDERS)}, not {order!r}.")
    forced = None if format_name is None else _registry.named(format_name)
    groups = [(name, _in_order(Path(name), _expand(Path(name), forced), order)) for name in names]
    formats = {item.format for _, items in groups for item in items}
    fairchem_may_read = {file_format.name for file_format in formats} <= {"ase-db", "aselmdb"}
    if order == "fairchem" or (
        order is None and all(file_format.sorts_lists for file_format in formats)
    ):
        groups.sort(key=lambda group: group[0])  # by name
    elif order is None and fairchem_may_read and names != sorted(names):
        _warn(
            f"The files are read as listed, but fairchem would sort them, with {min(names)} first. "
            "Pass order='fairchem' or order='given' (--order) to say which your dataset does."
        )
    return [item for _, items in groups for item in items]


def _in_order(path: Path, items: list[Item], order: str | None) -> list[Item]:
    """Put a folder's or glob's items in the `order` asked for, and warn if it is in doubt.

    They arrive sorted as text, which is how most libraries read them.
    """
    if len(items) < 2:
        return items
    natural = sorted(items, key=lambda item: _natural_key(str(item.path)))
    if order is None and natural != items and not items[0].format.sorts_lists:
        # Find the first place at which the two orders differ, to show in the warning.
        first, second = next((a, b) for a, b in zip(items, natural, strict=True) if a != b)
        _warn(
            f"The files of {path} are read in the order of their names as text, as pyarrow and "
            f"datasets do, so {first.path.name} comes before {second.path.name}. Pass "
            "order='given' (--order) if your dataset does so too, or order='natural' if it goes "
            "by their numbers."
        )
    _warn_of_splits(path, items)
    return natural if order == "natural" else items


def _warn_of_splits(path: Path, items: list[Item]) -> None:
    """Warn if a folder or glob takes in several splits, such as training and test data."""
    root = os.path.commonpath([item.path for item in items])
    subpaths = [os.path.relpath(item.path, root).replace(os.sep, "/") for item in items]
    splits = [name for name, words in _SPLITS.items() if any(map(words.search, subpaths))]
    # Hugging Face saves a `DatasetDict` with a subfolder for each split, whatever its name.
    if (path / "dataset_dict.json").is_file():
        splits = sorted({name.partition("/")[0] for name in subpaths if "/" in name})
    if len(splits) > 1:
        _warn(
            f"{path} holds the splits {splits}, which are all read, starting with {subpaths[0]}. "
            "Give the folder or a glob of one split, or a list of those that you mean."
        )


def _natural_key(name: str) -> list[str | int]:
    """Return a key that sorts "part2" before "part10"."""
    parts = re.split(r"(\d+)", name)  # text and digits take turns
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def _expand(path: Path, forced: Format | None) -> list[Item]:
    """Return the files of one path, folder or glob, sorted as text.

    `forced` is the format that the user named, if any. All files must have the same format.

    A folder is tried as one dataset, then as the output of `datasets.save_to_disk`, then as a
    collection of data files. If it has none, its subfolders are expanded in the same way.
    """
    if path.is_file():
        return [Item(path, forced or _registry.of_file(path))]
    if path.is_dir():
        # A format without suffixes is one whose datasets are folders.
        is_forced_folder = forced is not None and not forced.suffixes
        folder_format = forced if is_forced_folder else _registry.of_folder(path)
        if folder_format and forced in (None, folder_format):
            return [Item(path, folder_format)]
        if shards := _saved_shards(path):
            return [item for shard in shards for item in _expand(shard, forced)]
        entries = _entries(path)
    else:
        entries = [Path(name) for name in glob.glob(str(path), recursive=True)]
        if not entries:
            raise PlanError(f"{path} does not exist, and matches no file. Check the path.")

    files = _data_files(entries, forced, of_folder=path.is_dir())
    folders = sorted((entry for entry in entries if entry.is_dir()), key=str)
    items = [Item(file, forced or _registry.of_file(file)) for file in sorted(files, key=str)]
    if not items:  # the data lie in subfolders. Skip those named "_...", unless all are.
        data_folders = [folder for folder in folders if not folder.name.startswith("_")] or folders
        items = [item for folder in data_folders for item in _expand(folder, forced)]
        folders = [folder for folder in folders if folder not in data_folders]
    format_names = sorted({item.format.name for item in items})
    if len(format_names) != 1:
        holds = (
            f"files of several formats, {format_names}"
            if format_names
            else "no file of a known format"
        )
        raise PlanError(
            f"{path} holds {holds}. Use a narrower glob, a list, or format= (--format)."
        )
    if format_names == ["mace-hdf5"] and path.is_dir() and files != sorted(files, key=str):
        _warn(
            f"The files in {path} are read in sorted order, but MACE joins them as glob lists "
            "them, which differs here. Give both the same list of files."
        )
    return _with_subfolders(path, items, folders) if path.is_dir() else items


def _entries(folder: Path, pattern: str = "*") -> list[Path]:
    """Return what matches `pattern` in a folder, in the order of `glob`, without hidden files."""
    names = glob.glob(os.path.join(glob.escape(str(folder)), pattern), recursive=True)
    return [Path(name) for name in names]


def _data_files(entries: list[Path], forced: Format | None, of_folder: bool) -> list[Path]:
    """Pick the files that hold samples from the entries of a folder, or the matches of a glob.

    Documentation is always left out. Other .txt and .json files, and files derived from the data,
    are left out if there are likelier ones. `of_folder` is False for the matches of a glob.
    """
    files = [entry for entry in entries if not entry.is_dir() and _registry.by_suffix(entry)]
    if forced:
        files = [file for file in files if forced in _registry.by_suffix(file)]
        if not files and not of_folder:  # a glob's matches may have any suffix
            files = [entry for entry in entries if entry.is_file()]
    files = [file for file in files if not _DOCUMENTATION.fullmatch(file.name)]

    data = [file for file in files if not _LOOSE_TEXT.fullmatch(file.name)]
    if data:
        loose = [file for file in files if _LOOSE_TEXT.fullmatch(file.name)]
        # There may be .json shards beside .jsonl ones.
        files = data + [file for file in loose if has_like_records(file, data[0])]
    originals = [file for file in files if not _DERIVED.fullmatch(file.name)]
    return originals or files


def _with_subfolders(path: Path, items: list[Item], folders: list[Path]) -> list[Item]:
    """Add the files in a folder's subfolders if they are tables, and warn of any that are left out.

    As pyarrow does, this leaves out tables with a leading "_" in their own or a subfolder's name.

    `items` are the files found so far, and `folders` the subfolders that have not been read.
    """
    file_format = items[0].format
    listed = [item.path for item in items]
    suffixes = {file.suffix for file in listed}
    below = [file for folder in folders for file in _entries(folder, "**") if file.is_file()]
    data_below = _data_files(below, forced=None, of_folder=True)
    files = listed + [file for file in data_below if file.suffix in suffixes]

    def is_hidden(file: Path) -> bool:
        """Return whether the file, or a subfolder above it, begins with an underscore."""
        return any(part.startswith("_") for part in file.relative_to(path).parts)

    kept = listed
    if file_format.is_table:
        kept = [file for file in files if not is_hidden(file)] or files
    if skipped := sorted(set(files) - set(kept)):
        _warn(
            f"{len(skipped):,} files in {path} are not read, such as {skipped[0]}, though some "
            "libraries would read them. Give a glob or a list of the files that you mean."
        )
    if not file_format.is_table:
        return items
    return [Item(file, file_format) for file in sorted(kept, key=str)]


def _saved_shards(folder: Path) -> list[Path]:
    """Return the shards that `datasets.save_to_disk` lists in a folder, if it wrote that folder.

    An earlier save may have left other shards there, which must not be read.
    """
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / entry["filename"] for entry in state["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _warn(message: str) -> None:
    """Give a warning about which files are read, or in which order."""
    warnings.warn(message, stacklevel=3)

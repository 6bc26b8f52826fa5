"""Names under which the sizes of another library's dataset can be cached between runs.

A name is made of the dataset's files, and of the settings that decide what it loads from them. We
know both only for these very classes. Any other dataset, or a subclass, is scanned in every run.
"""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from ..sizes import identity_of_files
from ..support import is_exactly, package_of, packages_behind


class _Unknown(Exception):
    """A part of the dataset is the user's own code, or of a class that is not known."""


def cache_name_for(dataset: Any, *measure: Any) -> str | bool:
    """Return a value for `sizes_of`'s `cache`: a name that changes whenever the sizes could.

    For a dataset that is not known here, or whose files cannot be read, return True. That is the
    argument's default, and gives the cache no name.

    Args:
        measure: says in plain data what is counted, such as "edges" and a cutoff.
    """
    try:
        return repr([measure, _identity_of(dataset)])
    except (_Unknown, OSError):
        return True


def _identity_of(dataset: Any) -> list[Any]:
    """Return all that decides a dataset's samples, as plain data. Raise `_Unknown` if unsure.

    A class is known by its package and its name, so that none of these libraries is imported.
    """
    package, class_name = package_of(type(dataset)), type(dataset).__name__
    kind = package, class_name
    if kind in (("torch", "Subset"), ("fairchem", "Subset"), ("nequip", "SubsetByRandomSlice")):
        return [_identity_of(dataset.dataset), _digest(dataset.indices)]
    if kind in (("torch", "ConcatDataset"), ("fairchem", "ConcatDataset")):
        return [*map(_identity_of, dataset.datasets), _digest(dataset.cumulative_sizes)]
    if kind == ("fairchem", "AseDBDataset"):
        return _of_fairchem(dataset)
    if kind == ("nequip", "ASEDataset"):  # it holds its frames, whatever the file has become since
        return [_of_frames(dataset.data_list), *map(_of_nequip_transform, dataset.transforms)]
    if package == "nequip" and class_name in _NEQUIP_SETTINGS:
        return _of_nequip_file(dataset, class_name)
    if kind == ("metatrain", "DiskDataset"):
        return _files([dataset.zip_file_path])
    if kind == ("metatrain", "MemmapDataset"):
        return _files([Path(dataset.x.path).parent])
    if kind == ("datasets", "Dataset"):
        return _of_hugging_face(dataset)
    if package == "graphnet":
        return _of_graphnet(dataset)
    raise _Unknown


# For each of NequIP's datasets that read as they go: the attribute with its file, and those with
# its settings.
_NEQUIP_SETTINGS = {
    "NequIPLMDBDataset": ("file_path", "exclude_keys"),
    "NPZDataset": ("file_path", "key_mapping"),
    "HDF5Dataset": ("file_name", "key_mapping"),
}


def _of_nequip_file(dataset: Any, class_name: str) -> list[Any]:
    """Return the files, settings and transforms of a NequIP dataset that reads as it goes."""
    path, *settings = (getattr(dataset, name) for name in _NEQUIP_SETTINGS[class_name])
    paths = [path]
    if class_name == "HDF5Dataset":  # it takes several files in one string
        paths = str(path).split(";")
    return [_files(paths), _plain(settings), *map(_of_nequip_transform, dataset.transforms)]


def _of_frames(frames: list[dict[str, Any]]) -> str:
    """Return a digest of the tensors of NequIP's frames in memory."""
    digest = hashlib.sha256()
    for frame in frames:
        for name, tensor in sorted(frame.items()):
            digest.update(f"{name}{tensor.shape}".encode() + tensor.numpy(force=True).tobytes())
    return digest.hexdigest()


def _of_nequip_transform(transform: Any) -> list[Any]:
    """Return the class and the settings of one of NequIP's own transforms."""
    if package_of(type(transform)) != "nequip":
        raise _Unknown
    public = {name: value for name, value in vars(transform).items() if name[0] != "_"}
    buffers = {}
    if hasattr(transform, "named_buffers"):  # a torch module keeps its tensors apart
        buffers = dict(transform.named_buffers())
    return [type(transform).__name__, _plain(public), _plain(buffers)]


def _of_fairchem(dataset: Any) -> list[Any]:
    """Return the files and the config of an `AseDBDataset` that runs only fairchem's code."""
    if dataset.atoms_transform and packages_behind(dataset.atoms_transform) != {"fairchem"}:
        raise _Unknown
    return [_files([database.filename for database in dataset.dbs]), _plain(dataset.config)]


def _of_graphnet(dataset: Any) -> list[Any]:
    """Return the files, the events and the config of a dataset whose parts are all GraphNeT's."""
    parts = dataset._data_representation.modules()
    if any(package_of(type(part)) not in ("graphnet", "torch") for part in parts):
        raise _Unknown
    paths = dataset._path
    if not isinstance(paths, list):  # GraphNeT takes one database or several
        paths = [paths]
    return [_files(paths), _digest(dataset._indices), _plain(dataset.config.as_dict())]


def _of_hugging_face(dataset: Any) -> list[Any]:
    """Return the fingerprint of a dataset without a transform, and the files of its images."""
    import pyarrow.compute  # datasets has loaded it

    if dataset.format["type"] == "custom":  # a transform of the user's, as by `set_transform`
        raise _Unknown
    paths = []
    for name in sorted({"image", "images"} & set(dataset.column_names)):
        images = dataset.data.column(name)
        while hasattr(images.type, "value_type"):  # a row may hold lists of images
            images = pyarrow.compute.list_flatten(images)
        if not pyarrow.types.is_struct(images.type):  # they are addresses, which may serve anything
            raise _Unknown
        # An image that is stored in the table is covered by the fingerprint. The others are files.
        contents = pyarrow.compute.struct_field(images, "bytes")
        names = pyarrow.compute.struct_field(images, "path")
        paths += names.filter(contents.is_null()).drop_null().to_pylist()
    return [dataset._fingerprint, _files(paths)]


def _files(paths: Any) -> list[Any]:
    """Return what changes whenever one of these files, or of those in these folders, is written."""
    identities = []
    for path in (Path(each).absolute() for each in paths):
        files = [path] if path.is_file() else sorted(filter(_is_data, path.rglob("*")))
        if not files:
            raise _Unknown
        identities.append([str(path), identity_of_files(files)])
    return identities


def _is_data(file: Path) -> bool:
    """Return whether a file holds data, unlike our indexes and the lock that LMDB writes."""
    return file.is_file() and ".evenbatch" not in file.parts and file.name != "lock.mdb"


def _digest(indices: Any) -> str:
    """Return a hash of a sequence of integers."""
    return hashlib.sha256(np.asarray(indices, np.int64).tobytes()).hexdigest()


def _plain(settings: Any) -> Any:
    """Return settings as lists, texts and numbers, whose `repr` is the same in every run."""
    if settings is None or isinstance(settings, (str, int, float, slice, Path)):
        return settings
    if hasattr(settings, "items"):  # also OmegaConf's
        return [[str(name), _plain(value)] for name, value in settings.items()]
    if hasattr(settings, "tolist"):
        return settings.tolist()
    if isinstance(settings, (list, tuple)) or is_exactly(settings, "omegaconf", "ListConfig"):
        return [*map(_plain, settings)]
    raise _Unknown

"""Go through a user's samples as a DataLoader would, for streams and for `predict`."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ._contents import field_checksums, fields_of
from ._errors import PlanError
from ._identity import is_a

# Iterating one of these gives its columns, and not its rows. The values are the advice to give.
_TABLES = {
    ("pandas", "DataFrame"): "table.to_dict('records')",
    ("polars", "DataFrame"): "table.to_dicts()",
    ("pyarrow", "Table"): "table.to_pylist()",
    ("pyarrow", "RecordBatch"): "table.to_pylist()",
}
_WATCHED_SAMPLES = 9  # at the start of a pass, to see whether the source writes over them


def is_table(value: Any) -> bool:
    """Return whether `value` is a table of pandas, polars or Arrow."""
    return any(is_a(value, *kind) for kind in _TABLES)


def holds_samples(value: Any) -> bool:
    """Return whether `value` can be iterated or indexed, unlike a plain function."""
    return isinstance(value, Iterable) or hasattr(type(value), "__getitem__")


def check_samples(samples: Any) -> None:
    """Raise `PlanError` unless `samples` is something that `each_sample` can go through."""
    name = type(samples).__name__
    if isinstance(samples, (str, bytes, Mapping)) or not holds_samples(samples):
        raise PlanError(
            f"A {name} is no stream of samples. Pass an iterable of them, such as one split of a "
            "dataset, or a function that returns one."
        )
    for kind, rows in _TABLES.items():
        if is_a(samples, *kind):
            raise PlanError(f"Iterating a {name} gives its columns. Pass its rows: {rows}.")
    if not isinstance(samples, Iterable) and not hasattr(type(samples), "__len__"):
        raise PlanError(
            f"A {name} has __getitem__, but no __len__ to say where it ends. Give it a __len__ or "
            "an __iter__."
        )


def each_sample(samples: Any) -> Iterator[Any]:
    """Return an iterator over the samples: by index for a map-style dataset, else by `iter`."""
    check_samples(samples)
    is_torch_dataset = is_a(samples, "torch.utils.data", "Dataset")
    is_map_style = is_torch_dataset and not is_a(samples, "torch.utils.data", "IterableDataset")
    if not isinstance(samples, Iterable) or (is_map_style and _has_index(samples)):
        iterator: Iterator[Any] = (samples[index] for index in range(len(samples)))
    else:
        iterator = never_rewound(iter(samples))
    return itertools.chain(_first_samples_checked(iterator), iterator)


def _first_samples_checked(iterator: Iterator[Any]) -> Iterator[Any]:
    """Yield the first few samples, and raise `PlanError` if reading them overwrites the first.

    We hold many samples at a time, so all of them would become those that were read last.
    """
    for first in itertools.islice(iterator, 1):  # runs once, or never if there is none
        yield first
        if isinstance(first, (str, bytes, int, float)):  # those cannot change
            return
        # Taken anew before each read, since the user's own loop may change a sample.
        before = field_checksums(first)
        for sample in itertools.islice(iterator, _WATCHED_SAMPLES - 1):
            if _is_overwritten(first, before, sample):
                raise PlanError(
                    "The source writes a sample over an earlier one, in the same "
                    f"{type(sample).__name__} or in a buffer that they share. Samples are read "
                    "ahead, so the earlier would be lost. Let it yield copy.deepcopy(sample)."
                )
            yield sample
            before = field_checksums(first)


def _is_overwritten(sample: Any, checksums_before: list[int], later_sample: Any) -> bool:
    """Return whether reading `later_sample` has written over `sample`.

    It has if an array in `sample` has changed, or if another field has changed to the later
    sample's value. Other changes, as of a counter or a cache that samples share, do no harm.
    """
    checksums = field_checksums(sample)
    if checksums == checksums_before:
        return False
    later = field_checksums(later_sample)
    fields = zip(fields_of(sample), checksums_before, checksums, later, strict=False)
    return any(
        before != now and (now == of_later or hasattr(field, "dtype"))
        for field, before, now, of_later in fields
    )


def _has_index(dataset: Any) -> bool:
    """Return whether a torch dataset has a length, and overrides the `__getitem__` that raises."""
    is_own = type(dataset).__getitem__.__qualname__ != "Dataset.__getitem__"
    return is_own and hasattr(type(dataset), "__len__")


def never_rewound(iterator: Iterator[Any]) -> Iterator[Any]:
    """Wrap an iterator, so that only `next` is called on it, and never again once it has ended.

    `islice` and `for` call `iter` on what they get, and many a dataset that is its own iterator
    then starts anew. Some also start anew at the next `next` after their end.
    """
    # `map` ends when `next` does, and `chain` then lets go of it for good.
    return itertools.chain(map(next, itertools.repeat(iterator)))

"""Go through a user's samples as a DataLoader would."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ._contents import field_checksums, fields_of
from ._errors import PlanError
from ._identity import is_a

# Iterating one of these gives its columns, and not its rows. Each has its way to the rows.
_TABLES = {
    ("pandas", "DataFrame"): "table.to_dict('records')",
    ("polars", "DataFrame"): "table.to_dicts()",
    ("pyarrow", "Table"): "table.to_pylist()",
    ("pyarrow", "RecordBatch"): "table.to_pylist()",
}
_WATCHED_SAMPLES = 9  # at the start of a pass, to see whether the source writes over them


def is_table(value: Any) -> bool:
    """Return whether it is a table of pandas, polars or Arrow."""
    return any(is_a(value, *kind) for kind in _TABLES)


def holds_samples(value: Any) -> bool:
    """Return whether Python can iterate it, and so whether it is more than a function."""
    return isinstance(value, Iterable) or hasattr(type(value), "__getitem__")


def check_samples(samples: Any) -> None:
    """Raise `PlanError` unless `each_sample` knows how to go through these."""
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
    """Begin one pass. A map-style dataset is read by its length, and anything else is iterated."""
    check_samples(samples)
    is_torchs = is_a(samples, "torch.utils.data", "Dataset")
    is_map_style = is_torchs and not is_a(samples, "torch.utils.data", "IterableDataset")
    if not isinstance(samples, Iterable) or (is_map_style and _has_index(samples)):
        iterator: Iterator[Any] = (samples[index] for index in range(len(samples)))
    else:
        iterator = never_rewound(iter(samples))
    return itertools.chain(_first_samples_checked(iterator), iterator)


def _first_samples_checked(iterator: Iterator[Any]) -> Iterator[Any]:
    """Yield the first few samples, and raise `PlanError` if reading them overwrites the first.

    We hold many samples at a time, so all of them would become those that were read last.
    """
    for first in itertools.islice(iterator, 1):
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
    """Return whether an array in the sample has changed, or a field has become the later one's."""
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
    """Return whether it has a length, and a `__getitem__` other than torch's, which only raises."""
    is_own = type(dataset).__getitem__.__qualname__ != "Dataset.__getitem__"
    return is_own and hasattr(type(dataset), "__len__")


def never_rewound(iterator: Iterator[Any]) -> Iterator[Any]:
    """Return the same items, from an iterator that is safe to hand to `islice` or `for`.

    Those call `iter` on it again, and many a dataset then starts anew. Some also do so once they
    have ended, so it is not asked again after that.
    """
    # `chain` lets go of its input once that has ended.
    return itertools.chain(map(next, itertools.repeat(iterator)))

"""Samples end to end in rows, and the proof that a model keeps them apart."""

import bisect
import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..padding import IGNORED
from ..planning import whole
from ..sizes import random_state_kept
from ..support import PlanError

_USE_PADDING = "Plan with padded=True, and use a collator that pads."
_TRIAL_LENGTHS = (5, 7, 4)
# How far outputs may differ, as a share of the largest. Rows of one shape round alike, so even a
# small difference between two such is a leak. A row of another shape rounds otherwise.
_LEAK, _OTHER_SHAPE, _OTHER_SHAPE_ROUNDINGS = 1e-5, 1e-2, 30


@dataclasses.dataclass(frozen=True)
class PackedCollator:
    """Lays samples with `input_ids`, and `labels` if they differ, end to end in rows.

    The result goes into `model(**batch)`. It has positions that restart with each sample, no
    attention mask and `use_cache=False`, from which transformers keeps the samples apart, and the
    offsets that variable-length kernels need. No sample is asked to predict the next one's start.

    >>> batch = PackedCollator()([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])
    >>> batch["position_ids"].tolist(), batch["labels"].tolist()
    ([[0, 1, 2, 0, 1]], [[-100, 6, 7, -100, 9]])

    Args:
        pad_to: the width of a row: the plan's `max_total`. By default, as little as will do.
        rows: the plan's `rows`. By default as few as `pad_to` needs, or else one.
        max_samples: with `pad_to`, the most samples in a batch. It shortens the offsets, which
            otherwise have room for a sample at every position.
        pad_token_id: what padding holds. It never affects a sample.
        first_position: of each sample.
    """

    pad_to: int | None = None
    _: dataclasses.KW_ONLY
    rows: int | None = None
    max_samples: int | None = None
    pad_token_id: int = 0
    first_position: int = 0

    def __post_init__(self) -> None:
        for name, least in {"pad_to": 1, "rows": 1, "max_samples": 1, "first_position": 0}.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole(name, getattr(self, name), least))

    @staticmethod
    def measure(sample: Mapping[str, Any]) -> dict[str, int]:
        """Return a sample's sizes: "input_ids" for the cap, and "labels" for the weights."""
        ids, labels = _ids_and_labels(sample)
        return {"input_ids": len(ids), "labels": int((labels[1:] != IGNORED).sum())}

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        pairs = [pair for pair in map(_ids_and_labels, samples) if len(pair[0])]
        lengths = [len(ids) for ids, _ in pairs]
        width = self.pad_to or self._least_width(lengths)
        starts = _starts_in_rows(lengths, width)
        rows = (starts[-1] // width + 1) if starts else 1
        if max(lengths, default=0) > width or rows > (self.rows or rows):
            raise PlanError(
                f"{len(lengths)} samples of {sum(lengths):,} tokens, the longest of "
                f"{max(lengths):,}, do not fit {self.rows or 'any'} row(s) of {width:,}. Give the "
                f"plan max_total={width}, the collator's rows, and sizes that count every token."
            )
        rows = self.rows or rows
        ids = torch.full((rows * width,), self.pad_token_id)
        labels, positions = torch.full_like(ids, IGNORED), torch.zeros_like(ids)
        opens = torch.arange(rows * width) % width == 0
        for start, (own_ids, own_labels) in zip(starts, pairs, strict=True):
            stop = start + len(own_ids)
            ids[start:stop], labels[start + 1 : stop] = own_ids, own_labels[1:]
            positions[start:stop] = torch.arange(len(own_ids))
            opens[start] = True
            opens[stop : stop + 1] = True  # a row's padding is one more sequence
        offsets = self._offsets(opens, rows, len(lengths))
        longest = width if self.pad_to else int(offsets.diff().max())
        return {
            "input_ids": ids.view(rows, width),
            "labels": labels.view(rows, width),
            "position_ids": positions.view(rows, width) + self.first_position,
            "seq_idx": (opens.cumsum(0) - 1).int().view(rows, width),
            "cu_seq_lens_q": offsets,
            "cu_seq_lens_k": offsets,
            "max_length_q": longest,
            "max_length_k": longest,
            "use_cache": False,  # with a cache, transformers lets the samples see each other
        }

    def _least_width(self, lengths: list[int]) -> int:
        """Return the narrowest width at which the samples fit into the rows."""

        def suffices(width: int) -> bool:
            return _starts_in_rows(lengths, width)[-1] < width * (self.rows or 1)

        if not lengths:
            return 1
        return bisect.bisect(range(sum(lengths)), False, max(lengths), key=suffices)

    def _offsets(self, opens: torch.Tensor, rows: int, samples: int) -> torch.Tensor:
        """Return where each sequence starts and the last ends. With `pad_to`, empty ones follow."""
        starts = opens.nonzero().flatten()
        if samples > (self.max_samples or samples):
            raise PlanError(
                f"A batch has {samples} samples, above the collator's max_samples="
                f"{self.max_samples}. Give the plan the same max_samples."
            )
        room = self.max_samples + rows if self.max_samples else len(opens)
        offsets = torch.full(
            ((room if self.pad_to else len(starts)) + 1,), len(opens), dtype=torch.int32
        )
        offsets[: len(starts)] = starts
        return offsets


def check_packing(model: Any, collator: Any) -> None:
    """Raise `PlanError` unless `model(**collator(samples))` treats each sample as if it were alone.

    It runs a few rows of 16 tokens without gradients, and leaves no trace. Any collator that lays
    samples end to end can be checked.
    """
    if isinstance(collator, PackedCollator):
        collator = unpadded(collator)
    name, fix = type(getattr(model, "module", model)).__name__, _USE_PADDING
    table = next((part for part in model.modules() if isinstance(part, torch.nn.Embedding)), None)
    if table is None:
        raise PlanError(f"{name} has no embedding of tokens, so it takes no packed rows. {fix}")
    tokens, device = table.num_embeddings, table.weight.device
    # Special tokens, which some models treat apart, lie at the ends of a vocabulary.
    ids = (number * 7 % max(tokens // 2, 1) + tokens // 4 for number in itertools.count())
    first, middle, last, other_first, _, other_last = (
        list(itertools.islice(ids, length)) for length in 2 * _TRIAL_LENGTHS
    )
    try:
        batches = [
            collator([{"input_ids": sample, "labels": sample} for sample in row])
            for row in ((first, middle, last), (other_first, middle, other_last))
        ]
    except (KeyError, TypeError, AttributeError) as error:
        warnings.warn(
            f"The collator cannot pack plain lists of input_ids and labels ({error!r:.200}), so "
            f"it is not checked that {name} keeps packed samples apart. In EvenBatchTrainer, "
            "spot_check=False says that you have.",
            stacklevel=2,
        )
        return
    with trying(model):
        try:
            own = slice(len(first), len(first) + len(middle))
            between, elsewhere = (_outputs(model, batch, device)[own] for batch in batches)
            alone = _outputs(model, {"input_ids": torch.tensor([middle])}, device)
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            raise PlanError(f"{name} cannot take packed rows ({error!r:.200}). {fix}") from error
    # Under autocast, a product has a lower precision than the weights.
    one = torch.ones(1, 1, device=device, dtype=table.weight.dtype)
    digit, largest = torch.finfo((one @ one).dtype).eps, float(alone.abs().max())
    if not (gap := float((between - elsewhere).abs().max())) <= max(digit, _LEAK) * largest:
        raise PlanError(
            f"In a packed row, {name} lets samples see each other: a sample's output changes by "
            f"{gap:.2g} with its neighbours. {fix}"
        )
    tolerance = max(_OTHER_SHAPE_ROUNDINGS * digit, _OTHER_SHAPE) * largest
    if not (gap := float((between - alone).abs().max())) <= tolerance:
        raise PlanError(
            f"In a packed row, {name} gives a sample other outputs than alone, by {gap:.2g}. If "
            f"its positions do not start at 0, pass PackedCollator(first_position=...). {fix}"
        )


@contextlib.contextmanager
def trying(model: Any) -> Iterator[None]:
    """Run the model without dropout or gradients, and leave no trace in it."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), random_state_kept():
            yield
    finally:
        for module, training in modes:
            module.training = training


def _outputs(model: Any, batch: Mapping[str, Any], device: torch.device) -> torch.Tensor:
    """Return the model's first output for the first row. Without labels, that is its logits."""
    moved = {
        k: v.to(device) if torch.is_tensor(v) else v for k, v in batch.items() if k != "labels"
    }
    found = model(**moved)
    if isinstance(found, Mapping):
        found = next(value for value in found.values() if value is not None)
    result: torch.Tensor = (found if torch.is_tensor(found) else found[0])[0].float()
    return result


def unpadded(collator: PackedCollator) -> PackedCollator:
    """Return the collator without its fixed shape, which trials and evaluation do not need."""
    return dataclasses.replace(collator, pad_to=None, rows=None, max_samples=None)


def _ids_and_labels(sample: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a sample's tokens and labels as flat tensors, without any padding."""
    if "input_ids" not in sample:
        raise PlanError(f"A sample needs input_ids, and has {list(sample)}. Tokenize it first.")
    ids = torch.as_tensor(sample["input_ids"], dtype=torch.int64)
    labels = (
        ids
        if sample.get("labels") is None
        else torch.as_tensor(sample["labels"], dtype=torch.int64)
    )
    if ids.ndim != 1 or labels.shape != ids.shape:
        raise PlanError(
            f"A sample has input_ids of shape {tuple(ids.shape)} and labels of "
            f"{tuple(labels.shape)}. Give one flat sequence, with a label for each token."
        )
    if sample.get("attention_mask") is not None:  # it was padded when it was tokenized
        real = torch.as_tensor(sample["attention_mask"]) != 0
        return ids[real], labels[real]
    return ids, labels


def _starts_in_rows(lengths: list[int], width: int) -> list[int]:
    """Return where each sample starts, counted through all rows.

    Each row takes the next samples for as long as they fit.
    """
    starts, end = [], 0
    for length in lengths:
        if end % width + length > width:
            end += -end % width
        starts.append(end)
        end += length
    return starts

"""Find out whether a model keeps apart the samples that share a row.

One sample is run between different neighbours. If it cannot see them, its outputs stay the same
to the last digit, in any precision. So the trials avoid all else that would change how they round:

1. All batches have one shape.
2. A causal model's two neighbours only swap places. A mixture of experts then gives each expert as
   many tokens as before. A model that looks both ways may not notice a swap, so it gets others.
3. One batch is run twice, which shows the noise of kernels that are not deterministic.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from ..sizes import random_state_kept
from ..support import PlanError, is_out_of_memory
from ._packed_rows import PackedCollator
from ._trying import trying

_USE_PADDING = "Plan with padded=True, and use a collator that pads."
_SAMPLE, _NEIGHBOUR, _PADDING = 7, 5, 3  # tokens in a row of a trial
# How far outputs may differ, as a share of the largest: in a batch of one shape, and of another.
_LEAK, _OTHER_SHAPE, _OTHER_SHAPE_ROUNDINGS = 1e-5, 1e-2, 30
_NOISES = 4  # how many times the difference between two equal runs is still no leak
# Entries of each token's output that are compared. Any logit is made of the whole hidden state.
_ENTRIES = 128


def check_packing(model: Any, collator: Any) -> None:
    """Raise `PlanError` unless `model(**collator(samples))` treats each sample as if it were alone.

    It runs a few rows of 20 tokens without gradients, and leaves no trace. Any collator that lays
    samples end to end can be checked. Check the model as it will train: on its device, with its
    attention, and under its autocast.
    """
    name = type(getattr(model, "module", model)).__name__
    is_ours = isinstance(collator, PackedCollator)
    if fault := _fault(model, _for_trials(collator, 1) if is_ours else collator, 1):
        raise PlanError(f"{name} {fault}. {_USE_PADDING}")
    if not is_ours or collator.rows == 1 or not (collator.rows or collator.pad_to):
        return
    # Under flash attention, some models drop the offsets. The positions then serve only one row.
    if fault := _fault(model, _for_trials(collator, 2), 2):
        raise PlanError(
            f"With several rows in a batch, {name} {fault}. One row works: plan without rows, and "
            "pass PackedCollator(rows=1)."
        )


def _for_trials(collator: PackedCollator, rows: int) -> PackedCollator:
    """Return a collator that makes the same kind of batch, but in short rows."""
    width = _SAMPLE + 2 * _NEIGHBOUR + _PADDING if collator.pad_to else None
    return dataclasses.replace(collator, pad_to=width, rows=rows, max_samples=None)


def _fault(model: Any, collator: Any, rows: int) -> str | None:
    """Return what the model does wrong with batches of so many rows, or None."""
    table = next((part for part in model.modules() if isinstance(part, torch.nn.Embedding)), None)
    if table is None:
        return "has no embedding of tokens, so it takes no packed rows"
    # Special tokens, which some models treat apart, lie at the ends of a vocabulary.
    tokens = table.num_embeddings
    ids = (number * 7 % max(tokens // 2, 1) + tokens // 4 for number in itertools.count())
    sample, a, b, c, d = (list(itertools.islice(ids, n)) for n in (_SAMPLE, *4 * [_NEIGHBOUR]))
    try:
        with random_state_kept(collator):
            batches = [
                collator([{"input_ids": s, "labels": s} for s in rows * [before, sample, after]])
                for before, after in ((a, b), (a, b), (b, a), (c, d), (d, c))
            ]
    except Exception as error:
        raise PlanError(
            f"The collator cannot pack plain lists of input_ids and labels ({error!r:.200}), so it "
            "cannot be checked that the model keeps packed samples apart. Let it take such samples "
            "too. Or check that yourself, and in EvenBatchTrainer pass spot_check=False."
        ) from error
    alone = {"input_ids": torch.tensor([sample])}
    alone |= {name: batches[0][name] for name in {"use_cache"} & batches[0].keys()}
    plain = [alone, alone | {"input_ids": torch.tensor([sample + a, sample + b])}]
    plain.append(alone | {"position_ids": torch.arange(_NEIGHBOUR, _NEIGHBOUR + _SAMPLE)[None]})
    try:
        with trying(model):
            packed = [_outputs(model, batch, table)[:rows, _NEIGHBOUR:] for batch in batches]
            unpacked = [_outputs(model, batch, table) for batch in plain]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"cannot take packed rows ({error!r:.200})"
    # Under autocast, a product has a lower precision than the weights.
    one = torch.ones(1, 1, device=table.weight.device, dtype=table.weight.dtype)
    rounding = max(torch.finfo(each.dtype).eps for each in (one @ one, packed[0]))
    return _verdict([each[:, :_SAMPLE].float() for each in (*packed, *unpacked)], rounding)


def _verdict(outputs: list[torch.Tensor], rounding: float) -> str | None:
    """Return the fault that the sample's outputs show, in the order of `_fault`'s trials."""
    a_b, a_b_again, b_a, c_d, d_c, alone, (before_a, before_b), moved = outputs
    largest = float(alone.abs().max())
    noise = _NOISES * _gap(a_b, a_b_again) + _LEAK * largest
    is_causal = _gap(before_a, before_b) <= noise
    pairs = ((a_b, b_a), (c_d, d_c)) if is_causal else ((a_b, c_d), (b_a, d_c))
    if not (gap := min(_gap(*pair) for pair in pairs)) <= noise:
        return (
            "lets the samples in a packed row see each other: a sample's output changes by "
            f"{gap:.2g} with its neighbours"
        )
    # A model that ignores position_ids may count from the row's start. In 16 bits that can be as
    # small as rounding, so such a model gets no allowance for it.
    ignores_positions = _gap(alone, moved) <= noise
    roundings = 0 if ignores_positions else _OTHER_SHAPE_ROUNDINGS
    tolerance = max(roundings * rounding, _OTHER_SHAPE) * largest
    if not (gap := _gap(a_b, alone)) <= tolerance:
        return (
            f"gives a sample in a packed row other outputs than alone, by {gap:.2g}. If its "
            "positions do not start at 0, pass PackedCollator(first_position=...)"
        )
    return None


def _gap(first: torch.Tensor, second: torch.Tensor) -> float:
    return float((first - second).abs().max())


def _outputs(model: Any, batch: Mapping[str, Any], table: Any) -> Any:
    """Return a few entries of each token's first output: without labels, of its logits.

    All logits of all trials could take more memory than training does under a fused loss.
    """
    moved = {
        name: part.to(table.weight.device) if torch.is_tensor(part) else part
        for name, part in batch.items()
        if name != "labels"
    }
    found = model(**moved)
    if isinstance(found, Mapping):
        found = next(value for value in found.values() if value is not None)
    found = found if torch.is_tensor(found) else found[0]
    if found.ndim < 3:
        raise ValueError(f"its output of shape {tuple(found.shape)} is not one for each token")
    # The largest entry is kept too, since the tolerances are shares of it.
    largest = torch.linalg.vector_norm(found, torch.inf, dim=-1, keepdim=True)
    return torch.cat([found[..., :: found.shape[-1] // _ENTRIES + 1], largest], dim=-1)

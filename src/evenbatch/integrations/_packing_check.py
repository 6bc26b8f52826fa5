"""Find out whether a model keeps apart the samples that share a row.

One sample is run between different neighbours. If it cannot see them, its outputs stay the same
to the last digit, in any precision. So the trials avoid all else that would change how they round:

1. All batches have one shape.
2. A causal model's two neighbours only swap places. A mixture of experts then gives each expert as
   many tokens as before. A model that looks both ways may not notice a swap, so it gets others.
3. One batch is run twice, which shows the noise of kernels that are not deterministic.

Users call `check_packing`, and so does `EvenBatchTrainer` once it sees a packed batch.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..sizes import random_state_kept
from ..support import PlanError, is_out_of_memory
from ._packed_rows import PackedCollator
from ._trying import trying

_USE_PADDING = "Plan with padded=True, and use a collator that pads."
# The tokens in a row of a trial: a neighbour, the sample, another neighbour, and maybe padding.
_SAMPLE_TOKENS = 7
_NEIGHBOUR_TOKENS = 5
_PADDING_TOKENS = 3
# How far outputs may differ, as a share of the largest one.
_SAME_SHAPE_TOLERANCE = 1e-5
_OTHER_SHAPE_TOLERANCE = 1e-2
_OTHER_SHAPE_ROUNDINGS = 30  # or this many rounding errors, if that is more
_NOISES = 4  # how many times the difference between two equal runs is still no leak
# Entries of each token's output that are compared. Any logit is made of the whole hidden state.
_ENTRIES = 128


class _Trials(NamedTuple):
    """The sample's outputs in each trial. The letters name four neighbours."""

    a_b: torch.Tensor  # packed between a and b
    a_b_again: torch.Tensor
    b_a: torch.Tensor
    c_d: torch.Tensor
    d_c: torch.Tensor
    alone: torch.Tensor
    continued: torch.Tensor  # two rows that are not packed: the sample goes on with a, and with b
    moved: torch.Tensor  # alone, at later positions


def check_packing(model: Any, collator: Any) -> None:
    """Raise `PlanError` unless `model(**collator(samples))` treats each sample as if it were alone.

    It runs a few rows of 20 tokens without gradients, and leaves no trace. Any collator that lays
    samples end to end can be checked. Check the model as it will train: on its device, with its
    attention, and under its autocast.
    """
    name = type(getattr(model, "module", model)).__name__
    is_ours = isinstance(collator, PackedCollator)
    one_row = _for_trials(collator, rows=1) if is_ours else collator
    if fault := _fault(model, one_row, rows=1):
        raise PlanError(f"{name} {fault}. {_USE_PADDING}")
    if not is_ours:  # only our collator can be asked for several rows
        return
    makes_one_row = collator.rows == 1 or not (collator.rows or collator.pad_to)
    if makes_one_row:
        return
    # Under flash attention, some models drop the offsets. The positions then serve only one row.
    if fault := _fault(model, _for_trials(collator, rows=2), rows=2):
        raise PlanError(
            f"With several rows in a batch, {name} {fault}. One row works: plan without rows, and "
            "pass PackedCollator(rows=1)."
        )


def _for_trials(collator: PackedCollator, rows: int) -> PackedCollator:
    """Return a collator that makes the same kind of batch, but in short rows."""
    width = _SAMPLE_TOKENS + 2 * _NEIGHBOUR_TOKENS + _PADDING_TOKENS if collator.pad_to else None
    return dataclasses.replace(collator, pad_to=width, rows=rows, max_samples=None)


def _fault(model: Any, collator: Any, rows: int) -> str | None:
    """Return what the model does wrong with batches of so many rows, or None.

    The text goes on from the model's name, in an error message.
    """
    table = next((part for part in model.modules() if isinstance(part, torch.nn.Embedding)), None)
    if table is None:
        return "has no embedding of tokens, so it takes no packed rows"
    sample, (a, b, c, d) = _sample_and_neighbours(table.num_embeddings)
    # The batches are in the order of `_Trials`.
    batches = _packed_batches(collator, sample, [(a, b), (a, b), (b, a), (c, d), (d, c)], rows)
    plain_batches = _plain_batches(sample, a, b, like=batches[0])
    try:
        with trying(model):
            # The sample comes after its first neighbour. `of_sample` cuts off what follows it.
            packed = [_outputs(model, batch, table)[:rows, _NEIGHBOUR_TOKENS:] for batch in batches]
            plain = [_outputs(model, batch, table) for batch in plain_batches]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"cannot take packed rows ({error!r:.200})"
    # Under autocast, a product has a lower precision than the weights.
    one = torch.ones(1, 1, device=table.weight.device, dtype=table.weight.dtype)
    rounding = max(torch.finfo(each.dtype).eps for each in (one @ one, packed[0]))
    of_sample = [outputs[:, :_SAMPLE_TOKENS].float() for outputs in (*packed, *plain)]
    return _verdict(_Trials(*of_sample), rounding)


def _sample_and_neighbours(vocabulary: int) -> tuple[list[int], list[list[int]]]:
    """Return the tokens of the sample, and those of four neighbours."""
    # Special tokens, which some models treat apart, lie at the ends of a vocabulary. So these are
    # spread over its middle half.
    first = vocabulary // 4
    half = max(vocabulary // 2, 1)
    ids = (first + number % half for number in itertools.count(step=7))
    sample = list(itertools.islice(ids, _SAMPLE_TOKENS))
    neighbours = [list(itertools.islice(ids, _NEIGHBOUR_TOKENS)) for _ in range(4)]
    return sample, neighbours


def _packed_batches(
    collator: Any, sample: list[int], neighbours: list[tuple[list[int], list[int]]], rows: int
) -> list[Any]:
    """Return a batch for each pair of neighbours, with the sample between them in every row."""
    batches = []
    try:
        with random_state_kept(collator):
            for before, after in neighbours:
                sequences = rows * [before, sample, after]
                batches.append(collator([{"input_ids": ids, "labels": ids} for ids in sequences]))
    except Exception as error:
        raise PlanError(
            f"The collator cannot pack plain lists of input_ids and labels ({error!r:.200}), so it "
            "cannot be checked that the model keeps packed samples apart. Let it take such samples "
            "too. Or check that yourself, and in EvenBatchTrainer pass spot_check=False."
        ) from error
    return batches


def _plain_batches(
    sample: list[int], a: list[int], b: list[int], like: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Return the batches of the trials that pack nothing: `alone`, `continued` and `moved`.

    They take `use_cache` from the packed batch `like`.
    """
    alone = {"input_ids": torch.tensor([sample])}
    if "use_cache" in like:
        alone["use_cache"] = like["use_cache"]
    continued = {**alone, "input_ids": torch.tensor([sample + a, sample + b])}
    later_positions = _NEIGHBOUR_TOKENS + torch.arange(_SAMPLE_TOKENS)
    moved = {**alone, "position_ids": later_positions[None]}
    return [alone, continued, moved]


def _verdict(trials: _Trials, rounding: float) -> str | None:
    """Return the fault that the trials show, or None. `rounding` is the precision's epsilon."""
    largest = float(trials.alone.abs().max())
    noise = _NOISES * _gap(trials.a_b, trials.a_b_again) + _SAME_SHAPE_TOLERANCE * largest
    # A model is causal if the tokens that follow the sample do not change its outputs.
    before_a, before_b = trials.continued
    is_causal = _gap(before_a, before_b) <= noise
    # A leak shows with both pairs of trials, so the smaller gap counts.
    if is_causal:
        gap = min(_gap(trials.a_b, trials.b_a), _gap(trials.c_d, trials.d_c))
    else:
        gap = min(_gap(trials.a_b, trials.c_d), _gap(trials.b_a, trials.d_c))
    if not gap <= noise:  # unlike `gap > noise`, this refuses NaN too
        return (
            "lets the samples in a packed row see each other: a sample's output changes by "
            f"{gap:.2g} with its neighbours"
        )
    # The sample must also give the same outputs as alone, where the other shape rounds differently.
    # A model that ignores position_ids may count from the row's start. In 16 bits that error can be
    # as small as rounding, so such a model gets no allowance for rounding.
    ignores_positions = _gap(trials.alone, trials.moved) <= noise
    roundings = 0 if ignores_positions else _OTHER_SHAPE_ROUNDINGS
    tolerance = max(roundings * rounding, _OTHER_SHAPE_TOLERANCE) * largest
    gap = _gap(trials.a_b, trials.alone)
    if not gap <= tolerance:
        return (
            f"gives a sample in a packed row other outputs than alone, by {gap:.2g}. If its "
            "positions do not start at 0, pass PackedCollator(first_position=...)"
        )
    return None


def _gap(first: torch.Tensor, second: torch.Tensor) -> float:
    """Return the largest difference between two tensors' entries."""
    return float((first - second).abs().max())


def _outputs(model: Any, batch: Mapping[str, Any], table: torch.nn.Embedding) -> torch.Tensor:
    """Run the model without labels, and return a few entries of each token's first output.

    That is usually its logits. All of them, for all trials, could take more memory than training
    does under a fused loss.
    """
    on_device = {
        name: part.to(table.weight.device) if torch.is_tensor(part) else part
        for name, part in batch.items()
        if name != "labels"
    }
    output = model(**on_device)
    if isinstance(output, Mapping):
        output = next(value for value in output.values() if value is not None)
    if not torch.is_tensor(output):
        output = output[0]
    if output.ndim < 3:
        raise ValueError(f"its output of shape {tuple(output.shape)} is not one for each token")
    # The largest entry is kept too, since the tolerances are shares of it.
    largest = torch.linalg.vector_norm(output, torch.inf, dim=-1, keepdim=True)
    stride = output.shape[-1] // _ENTRIES + 1
    return torch.cat([output[..., ::stride], largest], dim=-1)

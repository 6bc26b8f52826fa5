"""Hand the Trainer's loop one step after another, and train on each batch with its weights."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers import Trainer

from ...padding import pad_sequences
from ...serving import BatchInfo, Step
from ...support import PlanError, gathered
from .._patching import wrapped
from ._authors import users_counter
from ._backward import WeightedBackward
from ._collators import is_known_to_pack, is_packed
from ._feed import Feed
from ._parallelism import holding_back, is_sharded
from ._shared_counts import RankCounts, refuse_count_of_all_ranks, shared_counts
from ._units import OF_LABELS, Count, Loss
from ._weights import BatchWeights, CountedBatch, counting_alone, leading_term, weights_of_step


class _WholeStep(dict[str, Any]):
    """A step's batches as one, for the Trainer's loop, whose steps all have equally many.

    Its entries give the loop the step's count of tokens. No override ever sees it.
    """

    def __init__(self, batches: list[Any], trainer: Any) -> None:
        def all_have(name: str) -> bool:
            return all(isinstance(batch.get(name), torch.Tensor) for batch in batches)

        # `Trainer._track_num_input_tokens` (5.27) takes the mask's sum and the input's number of
        # entries, so neither is copied. Only without a mask does it look for padding in the input.
        super().__init__()
        skips_padding = trainer.args.include_num_input_tokens_seen == "non_padding"
        if skips_padding and all_have("attention_mask"):
            self["attention_mask"] = torch.stack([b["attention_mask"].sum() for b in batches])
        if all_have(name := getattr(trainer.model, "main_input_name", "input_ids")):
            inputs = [batch[name] for batch in batches]
            if skips_padding and "attention_mask" not in self:
                self[name] = torch.cat([each.flatten() for each in inputs])
            else:
                self[name] = inputs[0].new_zeros(()).expand(sum(each.numel() for each in inputs))
        self.step = Step(batches)


class Steps:
    """The steps of one run.

    It wraps `get_batch_samples` and `training_step` on the trainer itself, and so stands outside
    any subclass's overrides. Those get the real batches.

    Args:
        check_packing: raises `PlanError` if packed samples leak. None if that is not checked.

    Attributes:
        samples_done: by this rank, in this run.
        fetched: `global_step` when the last step was fetched, and that step's number of batches.
    """

    def __init__(
        self,
        trainer: Any,
        feed: Feed,
        loss: Loss,
        backward: WeightedBackward,
        check_packing: Callable[[], None] | None,
    ) -> None:
        self._trainer, self._feed, self._loss, self.backward = trainer, feed, loss, backward
        self._options, self.replicas = feed.source.options, feed.source.ranks.likely_size
        self._check_packing = check_packing
        self._ranks_saw_no_packing = False
        self._waiting: collections.deque[BatchWeights] = collections.deque()
        self._users_counter = users_counter(trainer)
        self._has_compared_counts = False
        self.samples_done = 0
        self.fetched = (0, 0)

    def installed(self) -> contextlib.ExitStack:
        """Step into the trainer, until the result is closed."""
        trainer = self._trainer
        undo = self.backward.installed()
        undo.enter_context(wrapped(trainer, "get_batch_samples", self._fetch_step))
        undo.enter_context(wrapped(trainer, "training_step", self._training_step))
        undo.enter_context(wrapped(trainer.callback_handler, "on_epoch_begin", self._begin_epoch))
        return undo

    def _begin_epoch(self, call_callbacks: Any, *args: Any, **kwargs: Any) -> Any:
        """Begin the feed's epoch after the callbacks. None runs again until the pass has begun."""
        control = call_callbacks(*args, **kwargs)
        self._feed.begin_epoch()
        return control

    def _fetch_step(
        self, stock: Any, batches: Iterator[Any], _: int, *args: Any, **kwargs: Any
    ) -> Any:
        """Fetch the batches of one step, and work out the weights of each."""
        trainer = self._trainer
        step = self._feed.next_step(batches)
        if not step:
            return [], None
        self.fetched = trainer.state.global_step, len(step)
        self._check_if_packed(step)

        def fetch(method: Any, some: list[Any]) -> Any:
            with counting_alone(trainer):
                return method(iter(some), len(some), *args, **kwargs)

        infos = [info for _, info in step]
        shaped = [self._in_shape(batch, info) for batch, info in step]
        fetched, items = fetch(stock, shaped)  # a subclass may change the batches here
        infos = _infos_of(fetched, shaped, infos)
        fillers = [batch for batch, info in zip(fetched, infos, strict=True) if info.filler]
        if items is not None and fillers:
            items = items - fetch(stock, fillers)[1]

        counted = [self._counted(batch, info) for batch, info in zip(fetched, infos, strict=True)]
        if items is not None and leading_term(self._loss) is None:
            count_alone = functools.partial(Trainer.get_batch_samples, trainer)
            counted = [
                each._replace(items=fetch(count_alone, [batch])[1])
                for each, batch in zip(counted, fetched, strict=True)
            ]
        weights = weights_of_step(
            self._loss, counted, items, trainer.args.device, self.replicas, self._sum_over_replicas
        )
        if not self._has_compared_counts:
            self._compare_counts(counted, items)
        else:
            self.backward.shared_counts = {}
        self._waiting = collections.deque(weights)
        self.samples_done += sum(len(info.indices) for info in infos if not info.filler)
        if self._options.cuts_steps and len(fetched) > 1:
            fetched = [_WholeStep(fetched, trainer)]
        return fetched, items

    def _compare_counts(self, counted: list[CountedBatch], items: Count | None) -> None:
        """Look for counts of the user's that span several batches, in the first step."""
        self._has_compared_counts = True
        if not (self._users_counter or self._loss.is_stated):
            return
        of_terms = {name: [float(b.counts[name]) for b in counted] for name in self._loss.units}
        ranks = gathered(RankCounts(of_terms, None if items is None else float(items)), None)
        if self._users_counter:
            refuse_count_of_all_ranks(ranks, self._users_counter)
        if self._loss.is_stated:
            rank = self._trainer.args.process_index
            self.backward.shared_counts = {n: shared_counts(ranks, rank, n) for n in of_terms}

    def _counted(self, batch: Any, info: BatchInfo) -> CountedBatch:
        """Count each term's unit in a batch."""
        counts: dict[str, Count] = self._loss.counts_in(batch, self._feed.loader.sizes_in(info))
        if info.filler:  # it was counted all the same, so that a mistake stops every rank
            return CountedBatch(dict.fromkeys(counts, 0), 0)
        return CountedBatch(counts, info.weight)

    def _sum_over_replicas(self, counts: torch.Tensor) -> torch.Tensor:
        """Add counts up over the model's replicas. The processes of one hold the same batches."""
        accelerator = self._trainer.accelerator
        if accelerator.num_processes == 1:
            return counts
        by_process: torch.Tensor = accelerator.gather(counts).view(-1, len(counts))
        return by_process.sum(dim=0) / int(accelerator.num_processes // self.replicas)

    def _training_step(self, stock: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the trainer's `training_step` on a batch, or on each batch of a whole step."""
        if not self._waiting or self.backward.in_hand:  # the user's code calls it, not the loop
            return stock(model, inputs, *args, **kwargs)
        if not isinstance(inputs, _WholeStep):
            return self.backward.train_on(stock, model, inputs, self._waiting.popleft())
        batches = inputs.step.in_turn(lambda: holding_back(self._trainer, model))
        return sum(
            self.backward.train_on(stock, model, batch, self._waiting.popleft())
            for batch in batches
        )

    def _check_if_packed(self, step: Step) -> None:
        """Check the model against leaks once a batch shows that the collator packs samples."""
        if self._check_packing is None:
            return
        found = [is_packed(batch, len(info.indices)) for batch, info in step]
        if is_known_to_pack(self._trainer.data_collator):
            found = [True]
        elif 1 in (self._options.batch_size, self._options.max_samples):
            found = [False]
        # The ranks of a sharded model can only run it together, so at first they decide together.
        # Later each looks by itself, since a collator may pack only the samples that fit.
        if not self._ranks_saw_no_packing:
            found = [verdict for of_rank in gathered(found, None) for verdict in of_rank]
        elif True in found and is_sharded(self._trainer):
            raise PlanError(
                "The collator has begun to put several samples into a row, and one rank of a "
                "sharded model cannot check that they do not see each other. Call "
                "check_packing(model, collator) before training, and pass spot_check=False."
            )
        self._ranks_saw_no_packing |= False in found
        if True in found:
            self._check_packing()
            self._check_packing = None

    def _in_shape(self, batch: Any, info: BatchInfo) -> Any:
        """Pad a batch to its planned shape, if it has one."""
        if not isinstance(info.shape, tuple):
            return batch
        rows, width = info.shape
        shape = rows, width - max(self._feed.loader.virtual.added.values(), default=0)
        if tuple(getattr(batch.get("input_ids"), "shape", shape)) == shape:
            return batch
        # Empty rows are harmless only where the loss is known to skip the label -100.
        is_by_token = isinstance(batch, Mapping) and getattr(batch.get("labels"), "ndim", 0) == 2
        if not (is_by_token and all(unit in OF_LABELS for unit in self._loss.units.values())):
            raise PlanError(
                "With shapes, batches are padded with empty rows, and this loss is not known to "
                "skip those. Pad and mask in the collator, with evenbatch.padding.pad_sequences "
                "and trainer.batch_sampler.plan.shape_of, or remove shapes."
            )
        token = getattr(getattr(self._trainer.model, "config", None), "pad_token_id", None)
        return pad_sequences(batch, shape, token or 0)[0]


def _infos_of(fetched: list[Any], given: list[Any], infos: list[BatchInfo]) -> list[BatchInfo]:
    """Return the `BatchInfo` of each batch that `get_batch_samples` has made of `given`."""
    if len(fetched) != len(given):
        raise PlanError(
            f"This trainer's get_batch_samples makes {len(fetched)} batches of a step's "
            f"{len(given)}. Let it return one for each, and say how to batch in batching={{...}}."
        )
    # It may return the same batches in another order, or new ones in their place.
    by_identity = {id(batch): info for batch, info in zip(given, infos, strict=True)}
    return [by_identity.get(id(batch), info) for batch, info in zip(fetched, infos, strict=True)]

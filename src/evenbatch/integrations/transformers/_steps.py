"""Hand the Trainer's loop one step after another, and train on each batch with its weights.

`_trainer` installs a `Steps` for each run. It takes a step's batches from `_feed`, counts them,
gets their weights from `_weights`, and passes each batch on to `_backward`.

- step: an optimiser step. It has one or more batches on each rank.
- feed: the object that the Trainer's loop gets as its training DataLoader.
- term: one summand of a loss. Its unit is what it is a mean over, such as samples or labels.
- filler: a batch of weight 0, which a rank runs only to keep in step with the others.
- replica: one copy of the model. Under tensor parallelism, several processes share one.
- cap: the limit on a batch's total size, such as `max_total` tokens.
"""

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
from ._units import LABEL_UNITS, Count, Loss
from ._weights import (
    BatchWeights,
    CountedBatch,
    counting_on_this_rank,
    term_for_num_items,
    weights_of_step,
)


class _WholeStep(dict[str, Any]):
    """Several batches of a step, disguised as one batch for the Trainer's loop.

    That loop gives every step equally many batches. Under `global_batch_size` with a cap, a step
    has as many as its samples need. `Steps._training_step` unpacks them, so no override sees this.

    The dict's entries serve only to give the loop the step's count of tokens.
    """

    def __init__(self, batches: list[Any], trainer: Trainer) -> None:
        def all_have(name: str) -> bool:
            return all(isinstance(batch.get(name), torch.Tensor) for batch in batches)

        # `Trainer._track_num_input_tokens` (5.27) takes the mask's sum and the input's number of
        # entries, so neither is copied. Only without a mask does it look for padding in the input.
        super().__init__()
        skips_padding = trainer.args.include_num_input_tokens_seen == "non_padding"
        if skips_padding and all_have("attention_mask"):
            self["attention_mask"] = torch.stack([b["attention_mask"].sum() for b in batches])
        name = getattr(trainer.model, "main_input_name", "input_ids")
        if all_have(name):
            inputs = [batch[name] for batch in batches]
            if skips_padding and "attention_mask" not in self:
                self[name] = torch.cat([each.flatten() for each in inputs])
            else:
                # One zero, viewed as that many entries, which takes no memory.
                self[name] = inputs[0].new_zeros(()).expand(sum(each.numel() for each in inputs))
        self.step = Step(batches)


class Steps:
    """Fetches the steps of one run, and trains on their batches.

    It wraps `get_batch_samples` and `training_step` on the trainer itself, and so stands outside
    any subclass's overrides. Those get the real batches.

    Args:
        check_packing: raises `PlanError` if packed samples leak. None if that is not checked.

    Attributes:
        samples_done: by this rank, in this run.
        replicas: the number of copies of the model that train side by side.
    """

    def __init__(
        self,
        trainer: Trainer,
        feed: Feed,
        loss: Loss,
        backward: WeightedBackward,
        check_packing: Callable[[], None] | None,
    ) -> None:
        self._trainer = trainer
        self._feed = feed
        self._loss = loss
        self.backward = backward
        self._options = feed.source.options
        self.replicas = feed.source.ranks.likely_size
        self._check_packing = check_packing
        self._ranks_saw_no_packing = False
        # Those of the fetched batches that have not been trained on yet, in their order.
        self._waiting_weights: collections.deque[BatchWeights] = collections.deque()
        self._users_counter = users_counter(trainer)  # the name of their counting method, or None
        self._has_compared_counts = False
        self.samples_done = 0
        self._fetched_at = 0  # the Trainer's `global_step` when the last step was fetched
        self._fetched_batches = 0  # in that step

    @property
    def batches_ahead(self) -> int:
        """The number of batches that have been fetched for a step that is not taken yet.

        A checkpoint in the middle of a step, as on SIGTERM, must not count those as trained on.
        """
        if self._fetched_at != self._trainer.state.global_step:  # that step has been taken since
            return 0
        return self._fetched_batches

    def installed(self) -> contextlib.ExitStack:
        """Wrap the trainer's methods that begin an epoch, fetch a step and train on a batch.

        It installs `WeightedBackward` as well. Closing the result undoes all of this.
        """
        trainer = self._trainer
        undo = self.backward.installed()
        undo.enter_context(wrapped(trainer, "get_batch_samples", self._fetch_step))
        undo.enter_context(wrapped(trainer, "training_step", self._training_step))
        undo.enter_context(wrapped(trainer.callback_handler, "on_epoch_begin", self._begin_epoch))
        return undo

    def _begin_epoch(self, call_callbacks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the callbacks' `on_epoch_begin`, and then begin the feed's epoch.

        The feed takes the next pass over it for that of training. In this order, no callback that
        looks at the batches can come between.
        """
        control = call_callbacks(*args, **kwargs)
        self._feed.begin_epoch()
        return control

    def _fetch_step(
        self,
        get_batch_samples: Callable[..., Any],
        batch_iterator: Iterator[Any],
        _: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[list[Any], Count | None]:
        """Fetch the batches of one step, and work out the weights of each.

        This wraps `Trainer.get_batch_samples`, and returns what that does: the batches and their
        `num_items_in_batch`. The number of batches that the loop asks for is ignored.
        """
        trainer = self._trainer
        step = self._feed.next_step(batch_iterator)
        if not step:
            return [], None
        self._fetched_at = trainer.state.global_step
        self._fetched_batches = len(step)
        self._check_if_packed(step)

        def fetch(method: Callable[..., Any], batches: list[Any]) -> Any:
            """Call a `get_batch_samples` on exactly these batches, for them and their count."""
            with counting_on_this_rank(trainer):
                return method(iter(batches), len(batches), *args, **kwargs)

        infos = [info for _, info in step]
        padded = [self._padded_to_shape(batch, info) for batch, info in step]
        fetched, num_items = fetch(get_batch_samples, padded)  # a subclass may change the batches
        infos = _infos_of(fetched, padded, infos)
        fillers = [batch for batch, info in zip(fetched, infos, strict=True) if info.filler]
        if num_items is not None and fillers:  # their labels must not count in the step
            num_items = num_items - fetch(get_batch_samples, fillers)[1]

        counted = [self._counted(batch, info) for batch, info in zip(fetched, infos, strict=True)]
        if num_items is not None and term_for_num_items(self._loss) is None:
            # No term's count tells each batch's part of `num_items`, so the Trainer counts each.
            stock_method = functools.partial(Trainer.get_batch_samples, trainer)
            counted = [
                each._replace(num_items=fetch(stock_method, [batch])[1])
                for each, batch in zip(counted, fetched, strict=True)
            ]
        self._queue_weights(counted, num_items)
        self.samples_done += sum(len(info.indices) for info in infos if not info.filler)
        if self._options.cuts_steps and len(fetched) > 1:  # steps differ in their batches
            fetched = [_WholeStep(fetched, trainer)]
        return fetched, num_items

    def _queue_weights(self, counted: list[CountedBatch], num_items: Count | None) -> None:
        """Work out the weights of a step's batches, and keep them for `_training_step`."""
        device = self._trainer.args.device
        weights = weights_of_step(
            self._loss, counted, num_items, device, self.replicas, self._sum_over_replicas
        )
        if not self._has_compared_counts:  # this is the run's first step
            self._compare_counts(counted, num_items)
        else:
            self.backward.shared_counts = {}  # only the first step is checked
        self._waiting_weights = collections.deque(weights)

    def _compare_counts(self, counted: list[CountedBatch], num_items: Count | None) -> None:
        """Gather all ranks' counts of the first step, for the checks in `_shared_counts`.

        Those refuse user's code that divides by a count of several batches.
        """
        self._has_compared_counts = True
        if not (self._users_counter or self._loss.is_from_loss_unit):
            return
        of_terms = {
            name: [float(batch.counts[name]) for batch in counted] for name in self._loss.units
        }
        ranks = gathered(
            RankCounts(of_terms, None if num_items is None else float(num_items)), group=None
        )
        if self._users_counter:
            refuse_count_of_all_ranks(ranks, self._users_counter)
        if self._loss.is_from_loss_unit:
            rank = self._trainer.args.process_index
            self.backward.shared_counts = {
                name: shared_counts(ranks, rank, name) for name in of_terms
            }

    def _counted(self, batch: Any, info: BatchInfo) -> CountedBatch:
        """Count each term's unit in a batch."""
        counts: dict[str, Count] = self._loss.counts_in(batch, self._feed.loader.sizes_in(info))
        if info.filler:  # it was counted all the same, so that a mistake stops every rank
            return CountedBatch(dict.fromkeys(counts, 0), weight=0)
        return CountedBatch(counts, info.weight)

    def _sum_over_replicas(self, counts: torch.Tensor) -> torch.Tensor:
        """Add counts up over the model's replicas. The processes of one hold the same batches."""
        accelerator = self._trainer.accelerator
        if accelerator.num_processes == 1:
            return counts
        by_process: torch.Tensor = accelerator.gather(counts).view(-1, len(counts))
        processes_per_replica = int(accelerator.num_processes // self.replicas)
        return by_process.sum(dim=0) / processes_per_replica

    def _training_step(
        self, training_step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Run the trainer's `training_step` on a batch, or on each batch of a whole step."""
        # The loop calls this once for each fetched batch, and never from inside another call.
        is_called_by_user = not self._waiting_weights or self.backward.current_weights is not None
        if is_called_by_user:  # and not by the loop, so there is no weight to give
            return training_step(model, inputs, *args, **kwargs)
        if not isinstance(inputs, _WholeStep):
            return self.backward.train_on(
                training_step, model, inputs, self._waiting_weights.popleft()
            )
        batches = inputs.step.in_turn(lambda: holding_back(self._trainer, model))
        return sum(
            self.backward.train_on(training_step, model, batch, self._waiting_weights.popleft())
            for batch in batches
        )

    def _check_if_packed(self, step: Step) -> None:
        """Check the model against leaks once a batch shows that the collator packs samples.

        To pack is to put several samples into one row, and a leak is that they attend to each
        other. The check runs at most once.
        """
        if self._check_packing is None:
            return
        # For each batch: True if it is packed, False if not, and None if it cannot show that.
        verdicts = [is_packed(batch, len(info.indices)) for batch, info in step]
        if is_known_to_pack(self._trainer.data_collator):
            verdicts = [True]
        elif 1 in (self._options.batch_size, self._options.max_samples):
            verdicts = [False]  # no batch will ever have two samples
        # The ranks of a sharded model can only run it together, so at first they decide together.
        # Later each looks by itself, since a collator may pack only the samples that fit.
        if not self._ranks_saw_no_packing:
            verdicts = [verdict for of_rank in gathered(verdicts) for verdict in of_rank]
        elif True in verdicts and is_sharded(self._trainer):
            raise PlanError(
                "The collator has begun to put several samples into a row, and one rank of a "
                "sharded model cannot check that they do not see each other. Call "
                "check_packing(model, collator) before training, and pass spot_check=False."
            )
        if False in verdicts:  # from now on, the ranks no longer exchange their verdicts
            self._ranks_saw_no_packing = True
        if True in verdicts:
            self._check_packing()
            self._check_packing = None  # once is enough

    def _padded_to_shape(self, batch: Any, info: BatchInfo) -> Any:
        """Pad a batch to its planned shape, if it has one.

        Under the option `shapes`, each batch has one of a few fixed shapes. This raises `PlanError`
        if the loss might count the rows that are added.
        """
        if not isinstance(info.shape, tuple):  # no rows and width were planned
            return batch
        rows, width = info.shape
        # The planned width includes the tokens that PEFT will put before each row.
        # `added` has the same number under each size's name, and is empty without PEFT.
        virtual_tokens = max(self._feed.loader.virtual.added.values(), default=0)
        shape = rows, width - virtual_tokens
        # Nothing is to be done if the batch has that shape already, or has no `input_ids`.
        if tuple(getattr(batch.get("input_ids"), "shape", shape)) == shape:
            return batch
        # Empty rows are harmless only where the loss is known to skip the label -100.
        is_by_token = isinstance(batch, Mapping) and getattr(batch.get("labels"), "ndim", 0) == 2
        if not (is_by_token and all(unit in LABEL_UNITS for unit in self._loss.units.values())):
            raise PlanError(
                "With shapes, batches are padded with empty rows, and this loss is not known to "
                "skip those. Pad and mask in the collator, with evenbatch.padding.pad_sequences "
                "and trainer.batch_sampler.plan.shape_of, or remove shapes."
            )
        token = getattr(getattr(self._trainer.model, "config", None), "pad_token_id", None)
        return pad_sequences(batch, shape, token or 0)[0]


def _infos_of(fetched: list[Any], originals: list[Any], infos: list[BatchInfo]) -> list[BatchInfo]:
    """Return the `BatchInfo` of each batch that `get_batch_samples` has made of `originals`."""
    if len(fetched) != len(originals):
        raise PlanError(
            f"This trainer's get_batch_samples makes {len(fetched)} batches of a step's "
            f"{len(originals)}. Let it return one for each, and say how to batch in "
            "batching={...}."
        )
    # It may return the same batches in another order, or new ones in their place.
    by_identity = {id(batch): info for batch, info in zip(originals, infos, strict=True)}
    return [by_identity.get(id(batch), info) for batch, info in zip(fetched, infos, strict=True)]

"""Turn a Trainer's `batching` into samplers, streams and loaders.

This is the second layer of `EvenBatchTrainer`. It fills in the options that the user has left out,
plans a dataset or streams it, and returns a `TrainerLoader`. `_resuming` asks it for the loader of
training, and `_evaluating` for those of evaluation.

- stock: the Trainer's own, as it is without evenbatch.
- cap: the limit on a batch's total size, such as `max_total` tokens.
- measuring: the options that say where sizes come from: "sizes", "measure" or "column".
- spot check: loading a few samples, to compare them with their planned sizes.
- calibration: a measurement of the model's memory, from which a cap follows.
- virtual tokens: those that PEFT learns and puts before each row.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import GenerationMixin

from ... import calibration
from ...calibration import Calibration
from ...planning import as_columns, bytes_in, ceil_div, view_of
from ...sampler import DistributedBatchSampler
from ...serving import (
    MEASURING,
    SAMPLER_OPTIONS,
    loader_like,
    plan_arguments,
    refuse_unknown_options,
    spot_check,
)
from ...sizes import fields_sizes, guessed_column, is_stream, sizes_of
from ...streaming import Stream
from ...support import PlanError
from .._accumulation import refuse_accumulation
from .._packed_rows import PackedCollator
from ..accelerate._prepare import data_parallel_ranks, unshared
from . import _parallelism, _parents
from ._authors import inner_model, prompt_config_of
from ._checkpoints import RunRecord
from ._collators import Collate, padding_of
from ._loaders import TrainerLoader, VirtualTokens
from ._loss import LossTrainer

_SEQ2SEQ_COLUMNS = ("input_ids", "labels")
RANK_OPTIONS = {"num_replicas", "rank", "process_group"}
_STREAM_OPTIONS = set(inspect.signature(Stream).parameters) - {"source"}


@dataclasses.dataclass(frozen=True)
class PlannedDataset:
    """A dataset's sampler, with what its loader needs to know of the sizes.

    Attributes:
        virtual: the tokens of PEFT that the sampler's sizes include.
        column: the dataset's column that the sizes are from, if it was named.
        is_measured: the sizes were taken from the samples, and so need no spot check.
    """

    sampler: DistributedBatchSampler
    virtual: VirtualTokens
    column: Any
    is_measured: bool


class _CachedPlan(NamedTuple):
    """The training set's plan, with all that it was made from."""

    dataset: Any
    settings: tuple[Any, ...]
    planned: PlannedDataset


class BatchingTrainer(LossTrainer):
    """Makes a loader for any of its datasets.

    A subclass for another kind of trainer overrides `_known_padding` and `_default_measuring`.
    """

    _spot_check: bool
    _replace_batches: bool
    # After running out of memory: a lower `max_total` or `batch_size`, in place of the user's.
    _lowered_limits: dict[str, Any]
    _run_record = RunRecord()  # of the latest run
    _calibration: Calibration | None = None
    _cached_plan: _CachedPlan | None = None

    def _known_padding(self) -> dict[str, Any]:
        """Return `padded` and `pad_to_multiple_of`, if this kind of trainer knows its collator."""
        return {}

    def _default_measuring(self, dataset: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the option that gives a dataset's sizes, for a user who has given none.

        For an encoder-decoder under a padded cap, the result also has the cap that goes with those
        sizes. An empty result leaves it to the sampler to find the sizes.
        """
        cap = options.get("max_total")
        text_columns = [name for name in _SEQ2SEQ_COLUMNS if name in columns_of(dataset)]
        # An encoder-decoder's cap is for its inputs and for its labels. A calibration of padded
        # batches is for one size, and so cannot hold both.
        is_calibrated = options.keys() & {"calibration", "memory_limit"}
        has_padded_cap = cap and options.get("padded") and not is_calibrated
        if has_padded_cap and "input_ids" in text_columns and self._caps_labels(dataset):
            if isinstance(cap, Mapping) and "labels" not in text_columns:  # a set to predict on
                cap = {name: limit for name, limit in cap.items() if name != "labels"}
            return {"column": text_columns, "max_total": cap}
        if self._is_streamed(dataset):
            return {"column": "input_ids"}
        if self.args.length_column_name in columns_of(dataset):
            return {"column": self.args.length_column_name}
        return {}

    def _caps_labels(self, dataset: Any) -> bool:
        """Return whether the labels are a text of their own, which a decoder runs on."""
        model = inner_model(self)
        has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        writes_text = has_decoder and isinstance(model, GenerationMixin)
        return writes_text and not self._keeps_old_defaults(dataset)

    def _with_defaults(self, dataset: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return a dataset's options, with the padding, sizes and ranks that the user left out."""
        options = {**self._default_padding(dataset, options), **options}
        if not options.keys() & MEASURING:
            options.update(self._default_measuring(dataset, options))
        if not options.keys() & RANK_OPTIONS:
            options["num_replicas"], options["rank"] = data_parallel_ranks(self.accelerator)
        cap = options.get("max_total")
        columns = options.get("column")
        if isinstance(columns, list) and cap and not isinstance(cap, Mapping):
            options["max_total"] = dict.fromkeys(columns, cap)  # the same cap for each
        return options

    def _default_padding(self, dataset: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults of `padded` and `pad_to_multiple_of` for a dataset's batches."""
        # A calibration brings its own `padded`, and rows are packed.
        if options.get("padded") is False or "calibration" in options or options.get("rows"):
            return {}
        # With `batch_size` there is no cap to keep, and `padded` would sort the samples by length.
        if options.get("batch_size") or self._keeps_old_defaults(dataset):
            return self._known_padding()
        # What this kind of trainer knows of its collator overrides what is guessed from it.
        known = {name: value for name, value in self._known_padding().items() if value is not None}
        return {**padding_of(self.data_collator), **known}

    def _keeps_old_defaults(self, dataset: Any) -> bool:
        """Return whether this is the training set of a run that a release before 0.4 began.

        Such a run must go on with the same batches, and so with that release's defaults.
        """
        return self._run_record.began_before_0_4 and dataset is self.train_dataset

    def _virtual_tokens(self, dataset: Any, options: Mapping[str, Any]) -> VirtualTokens:
        """Return the tokens that PEFT adds to each of a dataset's rows."""
        config = prompt_config_of(self)
        if config is None or self._keeps_old_defaults(dataset):
            return VirtualTokens()
        return VirtualTokens.under(config.num_virtual_tokens, options)

    def _cap_check(self, dataset: Any) -> str | None:
        """Return what a loader does about a batch above the cap: "error", "warn" or None."""
        collator: Any = self.data_collator
        # A `PackedCollator` with `pad_to` pads on purpose, and refuses samples that do not fit.
        if not self._spot_check or (isinstance(collator, PackedCollator) and collator.pad_to):
            return None
        return "warn" if self._keeps_old_defaults(dataset) else "error"

    @property
    def _is_grouped(self) -> bool:
        """Whether `batching` keeps some kinds of samples out of each other's batches."""
        batching = self._batching
        return batching.get("groups") is not None or bool(batching.get("one_source_per_batch"))

    def _is_streamed(self, dataset: Any) -> bool:
        """Return whether a dataset is read as a stream, and not planned ahead by its sizes."""
        # Some streams, such as a lazy `CutSet`, can be indexed too. Then only the options tell.
        has_stream_options = bool(self._batching.keys() & {"sharded", "shards"})
        return is_stream(dataset) or (dataset is self.train_dataset and has_stream_options)

    def _training_options(self) -> dict[str, Any]:
        """Return `batching`, with the seed and the accumulation of the training arguments."""
        batching = self._batching
        accumulated = self.args.gradient_accumulation_steps
        if "accumulation_steps" in batching:
            raise PlanError("Set gradient_accumulation_steps, not batching's accumulation_steps.")
        # With both, a step has as many batches as its samples need under the cap.
        if batching.get("global_batch_size") and has_cap(batching):
            refuse_accumulation("gradient_accumulation_steps", accumulated)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return {"seed": seed, **batching, **self._lowered_limits, "accumulation_steps": accumulated}

    def _training_plan(self) -> PlannedDataset:
        """Return the plan of the training set, for the present dataset and arguments.

        The last plan is used again, unless something that it was made from has changed.
        """
        dataset: Any = self.train_dataset
        options = self._training_options()
        settings = (
            options["seed"],
            options["accumulation_steps"],
            self._lowered_limits,
            self._run_record.began_before_0_4,
            length_hint(dataset),  # a list may have grown
            self.data_collator,
            prompt_config_of(self),
        )
        cached = self._cached_plan
        if cached is None or cached.dataset is not dataset or cached.settings != settings:
            cached = _CachedPlan(dataset, settings, self._plan_for(dataset, options, "batching"))
            self._cached_plan = cached
        return cached.planned

    def _check_trainer(self) -> None:
        """Raise `PlanError` if this trainer, or its training set, cannot take planned batches."""
        _parents.refuse_named_sets(self.train_dataset)
        _parents.refuse_generating_parent(self, replace_batches=self._replace_batches)
        _parallelism.refuse_data_parallel(self)
        if not self._replace_batches:
            _parents.refuse_gathering_parent(self, self._known_parents, self._batching)
            _parallelism.refuse_split_batches(self)

    def _training_loader(self) -> TrainerLoader:
        """Return a loader of the training set, after checking that it may replace the stock one."""
        self._check_trainer()
        rows = self._batching.get("rows")
        if self._is_streamed(self.train_dataset):
            collate = self._get_collator_with_removed_columns(self.data_collator, "training")
            options = self._training_options()
            workers = self.args.dataloader_num_workers
            collate = self._with_rows(collate, rows)
            return self._stream_loader(self.train_dataset, options, collate, workers)
        # The Trainer's own loader has the dataset and the collator with unused columns removed.
        stock_loader = super().get_train_dataloader()
        if not self._replace_batches:
            _parents.refuse_special_sampler(self, stock_loader)
        planned = self._training_plan()
        collate = self._with_rows(stock_loader.collate_fn, rows)
        if self._spot_check and not planned.is_measured:
            spot_check.spot_check(view_of(planned.sampler.plan).samples, stock_loader)
        return self._plan_loader(
            stock_loader, planned, collate, self._cap_check(self.train_dataset)
        )

    def _with_rows(self, collate: Collate, rows: int | None) -> Collate:
        """Return `collate`, or for a `PackedCollator` without `rows` a copy with the plan's."""
        collator: Any = self.data_collator
        lacks_rows = isinstance(collator, PackedCollator) and not collator.rows
        if lacks_rows and rows and rows > 1:  # a plan of one row suits the collator as it is
            with_rows: Collate = dataclasses.replace(collator, rows=rows)
            return with_rows
        return collate

    def _plan_loader(
        self,
        stock_loader: DataLoader[Any],
        planned: PlannedDataset,
        collate: Collate,
        check: str | None,
    ) -> TrainerLoader:
        """Return a loader that loads as the Trainer's own does, but the planned batches."""
        inner = loader_like(
            stock_loader, stock_loader.dataset, batch_sampler=planned.sampler, collate_fn=collate
        )
        inner = unshared(self.accelerator, inner)
        return TrainerLoader(inner, planned.virtual, check, planned.column)

    def _stream_loader(
        self,
        source: Any,
        options: Mapping[str, Any],
        collate: Collate,
        workers: int,
        has_sizes: bool = True,
    ) -> TrainerLoader:
        """Return a loader of `source`, as a `Stream` under these options.

        Args:
            source: the user's iterable of samples.
            has_sizes: the measure gives real sizes, and does not just count the samples.
        """
        if isinstance(source, Stream):
            raise PlanError("Pass the source as train_dataset, and Stream's options as batching.")
        if options.get("remainder") == "uneven":
            raise PlanError("The Trainer's ranks need equal steps. Remove remainder='uneven'.")
        options = self._with_defaults(source, options)
        column = options.pop("column", None)
        measure = options.pop("measure", None) or functools.partial(fields_sizes, column)
        virtual = self._virtual_tokens(source, options) if has_sizes else VirtualTokens()
        if virtual.count:
            measure = functools.partial(_measure_with_virtual_tokens, virtual, measure)
        try:
            refuse_unknown_options(options, _STREAM_OPTIONS)
        except PlanError as error:
            raise PlanError(
                f"For a streamed dataset, batching has Stream's options. {error}"
            ) from None
        stream = Stream(source, measure=measure, **options)
        check = self._cap_check(source) if has_sizes else None
        loader = TrainerLoader(
            self._data_loader_of(stream, collate, workers), virtual, check, column
        )
        loader.has_sizes = has_sizes
        return loader

    def _data_loader_of(self, stream: Any, collate: Collate, workers: int) -> DataLoader[Any]:
        """Return a DataLoader of a `Stream`'s batches, under the training arguments."""
        args = self.args
        return DataLoader(
            stream,
            batch_size=None,
            collate_fn=collate,
            num_workers=workers,
            prefetch_factor=args.dataloader_prefetch_factor if workers else None,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            # With its own generator, starting an epoch leaves the dropout's random numbers alone.
            generator=torch.Generator().manual_seed(args.seed + args.process_index),
        )

    def _plan_for(
        self, dataset: Any, users_options: Mapping[str, Any], argument: str
    ) -> PlannedDataset:
        """Plan a dataset's batches. Errors name `argument`: "batching" or "eval_batching"."""
        options = self._with_defaults(dataset, users_options)
        column = options.get("column")
        virtual = self._virtual_tokens(dataset, options)
        # Sizes from a subclass's `_default_measuring` are right, though no sample shows them.
        is_measured = "sizes" in options and "sizes" not in users_options
        try:
            refuse_unknown_options(options, {*SAMPLER_OPTIONS, "sizes", "memory_limit"})
            # Releases before 0.4 might guess a column, and a run that they began must go on so.
            if not (options.keys() & MEASURING or self._keeps_old_defaults(dataset)):
                _refuse_guessed_column(dataset)
            if options.get("memory_limit"):
                options = self._calibrated(dataset, options)
            options.pop("memory_limit", None)
            sizes = options.pop("sizes", dataset)
            if virtual.count:
                sizes, options = _sizes_with_virtual_tokens(virtual, sizes, options)
            sampler = DistributedBatchSampler(sizes, **options)
        except PlanError as error:
            raise PlanError(
                f"{error}\nWith EvenBatchTrainer, the sampler's arguments go into "
                f"{argument}={{...}}, and an array of sizes into its entry 'sizes'. For samples "
                "that are dicts of tokens, 'column': 'input_ids' will do."
            ) from error
        _refuse_fewer_sizes(len(view_of(sampler.plan).samples), dataset)
        return PlannedDataset(
            sampler, virtual, column, is_measured or callable(options.get("measure"))
        )

    def _calibrated(self, dataset: Any, options: dict[str, Any]) -> dict[str, Any]:
        """Return the options with sizes and a calibration that keeps their `memory_limit`.

        The model is measured only once, and that serves every dataset and limit.
        """
        for name in ("calibration", "groups", "shapes", "rows"):
            if name in options:
                raise PlanError(f"memory_limit cannot be measured beside {name}. Give max_total.")
        if _parallelism.is_sharded(self):
            raise PlanError("A sharded model cannot be measured on one rank. Give max_total.")
        reading_options = {
            name: options.pop(name) for name in ("column", "cache", "workers") if name in options
        }
        sizes = options.pop("sizes", None)
        if sizes is None:
            sizes = sizes_of(dataset, options.pop("measure", None), **reading_options)
        if multiple := options.pop("pad_to_multiple_of", None):  # a calibration does not round
            sizes = ceil_div(sizes, multiple) * multiple
        limit = bytes_in(options["memory_limit"])
        if self._calibration is None:
            # This loader serves only for its dataset and collator, with unused columns removed.
            stock_loader = super().get_test_dataloader(dataset)
            self._calibration = self._calibration_of_model(
                stock_loader, sizes, limit, options.get("padded")
            )
        within_limit = calibration.with_limit(self._calibration, limit)
        return {**options, "sizes": sizes, "calibration": within_limit}

    def _calibration_of_model(
        self, stock_loader: DataLoader[Any], sizes: Any, limit: int, padded: Any
    ) -> Calibration:
        """Measure the memory of a few dozen batches, and return which fit into `limit` bytes."""
        model: Any = self.model

        def loss_of(batch: Any) -> Any:
            model.train()  # `calibrate_model` puts the mode back
            with self.accelerator.autocast():
                return sum(self._terms_without_training(batch).values())

        dataset = stock_loader.dataset
        collate = stock_loader.collate_fn
        with self._leaving_no_trace():
            return calibration.calibrate_model(
                model, loss_of, dataset, collate, limit, sizes=sizes, padded=bool(padded)
            )


def _refuse_guessed_column(dataset: Any) -> None:
    """Raise `PlanError` if only a guess would give a dataset's sizes."""
    if column := guessed_column(dataset):
        raise PlanError(
            "No column of the dataset is known to hold its samples' sizes, as 'input_ids' or "
            f"'length' would. Give 'column': {column!r} if that one does. Otherwise give 'column': "
            "'input_ids' to count them through the dataset's transform, or a 'measure'."
        )


def _refuse_fewer_sizes(sizes: int, dataset: Any) -> None:
    """Raise `PlanError` if some of a dataset's samples have no size, and so would never be used."""
    if sizes < length_hint(dataset):
        raise PlanError(
            f"There are {sizes:,} sizes for the dataset's {len(dataset):,} samples, so the last "
            "ones would never be used. Take the sizes from the dataset itself, after filtering. "
            f"To use only the first ones, pass torch.utils.data.Subset(dataset, range({sizes}))."
        )


def _sizes_with_virtual_tokens(
    virtual: VirtualTokens, sizes_or_dataset: Any, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the sizes plus the virtual tokens, and the options that reading them left over."""
    measure = options.pop("measure", None)
    sizes, options, _ = plan_arguments(
        sizes_or_dataset, measure, options, calibration=None, ranks=1
    )
    # Sizes may be stored in a narrow type, which the sum would overflow.
    columns = {name: column.astype(np.int64) for name, column in as_columns(sizes).items()}
    if isinstance(sizes, Mapping):
        return virtual.added_to(columns), options
    _, only_column = columns.popitem()
    return virtual.added_to(only_column), options


def _measure_with_virtual_tokens(
    virtual: VirtualTokens, measure: Callable[[Any], Any], sample: Any
) -> Any:
    """Return a streamed sample's sizes plus the virtual tokens."""
    return virtual.added_to(measure(sample))


def has_cap(options: Mapping[str, Any]) -> bool:
    """Return whether the options limit a batch's size, and not only its count."""
    return any(options.get(name) for name in ("max_total", "calibration", "memory_limit"))


def columns_of(dataset: Any) -> Collection[str]:
    """Return the names of a Hugging Face dataset's columns, or none for any other dataset."""
    return getattr(dataset, "column_names", None) or ()

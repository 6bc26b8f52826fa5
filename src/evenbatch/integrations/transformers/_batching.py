"""From a Trainer's `batching` to its samplers, streams and loaders."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from operator import length_hint
from typing import Any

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

_BOTH_SIDES = ("input_ids", "labels")
RANKS = {"num_replicas", "rank", "process_group"}
_OF_STREAMS = set(inspect.signature(Stream).parameters) - {"source"}


@dataclasses.dataclass(frozen=True)
class Planned:
    """A dataset's sampler.

    Attributes:
        column: the one that the sizes are from, if it was named.
        is_measured: the sizes were taken from the samples, and so need no spot check.
    """

    sampler: DistributedBatchSampler
    virtual: VirtualTokens
    column: Any
    is_measured: bool


class BatchingTrainer(LossTrainer):
    """Makes a loader for any of its datasets.

    A subclass for another kind of trainer overrides `_padding` and `_measuring`.
    """

    _spot_check: bool
    _replace_batches: bool
    _lowered: dict[str, Any]  # options that take the user's place, after running out of memory
    _record = RunRecord()  # of the latest run
    _calibration: Calibration | None = None
    _planned: tuple[Any, Any, Planned] | None = None  # the training set, its settings, its plan

    def _padding(self) -> dict[str, Any]:
        """Return `padded` and `pad_to_multiple_of`, if this kind of trainer knows its collator."""
        return {}

    def _measuring(self, dataset: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the option that gives a dataset's sizes, for a user who has given none."""
        cap, sides = options.get("max_total"), [n for n in _BOTH_SIDES if n in columns_of(dataset)]
        # A calibration of padded batches is for one size.
        is_calibrated = options.keys() & {"calibration", "memory_limit"}
        has_padded_cap = cap and options.get("padded") and not is_calibrated
        if has_padded_cap and "input_ids" in sides and self._caps_labels(dataset):
            if isinstance(cap, Mapping) and "labels" not in sides:  # a set to predict on
                cap = {name: limit for name, limit in cap.items() if name != "labels"}
            return {"column": sides, "max_total": cap}
        if self._is_streamed(dataset):
            return {"column": "input_ids"}
        name = self.args.length_column_name
        return {"column": name} if name in columns_of(dataset) else {}

    def _caps_labels(self, dataset: Any) -> bool:
        """Return whether the labels are a text of their own, which a decoder runs on."""
        model = inner_model(self)
        has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        writes_text = has_decoder and isinstance(model, GenerationMixin)
        return writes_text and not self._keeps_old_defaults(dataset)

    def _completed(self, dataset: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the user's options for a dataset, with all that they leave to the trainer."""
        options = self._usual_padding(dataset, options) | dict(options)
        if not options.keys() & MEASURING:
            options |= self._measuring(dataset, options)
        if not options.keys() & RANKS:
            options["num_replicas"], options["rank"] = data_parallel_ranks(self.accelerator)
        cap, columns = options.get("max_total"), options.get("column")
        if isinstance(columns, list) and cap and not isinstance(cap, Mapping):
            options["max_total"] = dict.fromkeys(columns, cap)
        return options

    def _usual_padding(self, dataset: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return how a dataset's batches count their padding, unless `options` say otherwise."""
        # A calibration brings its own `padded`, and rows are packed.
        if options.get("padded") is False or "calibration" in options or options.get("rows"):
            return {}
        # With `batch_size` there is no cap to keep, and `padded` would sort the samples by length.
        if options.get("batch_size") or self._keeps_old_defaults(dataset):
            return self._padding()
        known = {name: value for name, value in self._padding().items() if value is not None}
        return padding_of(self.data_collator) | known

    def _keeps_old_defaults(self, dataset: Any) -> bool:
        """Return whether this is the training set of a run that an earlier release began."""
        return self._record.began_before_0_4 and dataset is self.train_dataset

    def _virtual_tokens(self, dataset: Any, options: Mapping[str, Any]) -> VirtualTokens:
        """Return the tokens that PEFT adds to each of a dataset's rows."""
        config = prompt_config_of(self)
        if config is None or self._keeps_old_defaults(dataset):
            return VirtualTokens()
        return VirtualTokens.under(config.num_virtual_tokens, options)

    def _cap_check(self, dataset: Any) -> str | None:
        """Return what a loader of this dataset does about a batch above the cap."""
        collator: Any = self.data_collator
        # Such a collator pads on purpose, and refuses samples that do not fit.
        if not self._spot_check or (isinstance(collator, PackedCollator) and collator.pad_to):
            return None
        return "warn" if self._keeps_old_defaults(dataset) else "error"

    @property
    def _is_grouped(self) -> bool:
        """Whether `batching` keeps some kinds of samples out of each other's batches."""
        batching = self._batching
        return batching.get("groups") is not None or bool(batching.get("one_source_per_batch"))

    def _is_streamed(self, dataset: Any) -> bool:
        # Some sources, such as a lazy `CutSet`, have an index too.
        is_said = bool(self._batching.keys() & {"sharded", "shards"})
        return is_stream(dataset) or (dataset is self.train_dataset and is_said)

    def _training_options(self) -> dict[str, Any]:
        """Return `batching`, with the seed and the accumulation of the training arguments."""
        batching, accumulated = self._batching, self.args.gradient_accumulation_steps
        if "accumulation_steps" in batching:
            raise PlanError("Set gradient_accumulation_steps, not batching's accumulation_steps.")
        if batching.get("global_batch_size") and has_cap(batching):
            refuse_accumulation("gradient_accumulation_steps", accumulated)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return {"seed": seed, **batching, **self._lowered, "accumulation_steps": accumulated}

    def _training_plan(self) -> Planned:
        """Return the plan of the training set, for the present dataset and arguments."""
        dataset: Any = self.train_dataset
        options = self._training_options()
        settings = (
            *(options["seed"], options["accumulation_steps"], self._lowered),
            self._record.began_before_0_4,
            length_hint(dataset),  # a list may have grown
            self.data_collator,
            prompt_config_of(self),
        )
        if not self._planned or self._planned[0] is not dataset or self._planned[1] != settings:
            self._planned = dataset, settings, self._plan_for(dataset, options, "batching")
        return self._planned[2]

    def _check_trainer(self) -> None:
        """Raise `PlanError` if this trainer, or its training set, cannot take planned batches."""
        _parents.refuse_named_sets(self.train_dataset)
        _parents.refuse_generating_parent(self, insists=self._replace_batches)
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
            options, workers = self._training_options(), self.args.dataloader_num_workers
            collate = self._with_rows(collate, rows)
            return self._stream_loader(self.train_dataset, options, collate, workers)
        # The Trainer's own loader has the dataset and the collator with unused columns removed.
        stock_loader = super().get_train_dataloader()
        if not self._replace_batches:
            _parents.refuse_special_sampler(self, stock_loader)
        planned, collate = self._training_plan(), self._with_rows(stock_loader.collate_fn, rows)
        if self._spot_check and not planned.is_measured:
            spot_check.spot_check(view_of(planned.sampler.plan).samples, stock_loader)
        return self._plan_loader(
            stock_loader, planned, collate, self._cap_check(self.train_dataset)
        )

    def _with_rows(self, collate: Any, rows: int | None) -> Any:
        """Tell a `PackedCollator` the plan's rows, unless it has been told."""
        collator: Any = self.data_collator
        if isinstance(collator, PackedCollator) and rows and rows > 1 and not collator.rows:
            return dataclasses.replace(collator, rows=rows)
        return collate

    def _plan_loader(
        self, stock_loader: Any, planned: Planned, collate: Collate, check: str | None
    ) -> TrainerLoader:
        """Return a loader that loads as the Trainer's own does, but the planned batches."""
        dataset, sampler = stock_loader.dataset, planned.sampler
        inner = loader_like(stock_loader, dataset, batch_sampler=sampler, collate_fn=collate)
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
            has_sizes: the measure gives real sizes, and does not just count the samples.
        """
        if isinstance(source, Stream):
            raise PlanError("Pass the source as train_dataset, and Stream's options as batching.")
        if options.get("remainder") == "uneven":
            raise PlanError("The Trainer's ranks need equal steps. Remove remainder='uneven'.")
        options, args = self._completed(source, options), self.args
        column = options.pop("column", None)
        measure = options.pop("measure", None) or functools.partial(fields_sizes, column)
        virtual = self._virtual_tokens(source, options) if has_sizes else VirtualTokens()
        if virtual.count:
            measure = functools.partial(_measured_with, virtual, measure)
        try:
            refuse_unknown_options(options, _OF_STREAMS)
        except PlanError as error:
            raise PlanError(
                f"For a streamed dataset, batching has Stream's options. {error}"
            ) from None
        stream: Any = Stream(source, measure=measure, **options)
        inner: Any = DataLoader(
            stream,
            batch_size=None,
            collate_fn=collate,
            num_workers=workers,
            prefetch_factor=args.dataloader_prefetch_factor if workers else None,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            # With its own generator, starting an epoch leaves the dropout's random numbers alone.
            generator=torch.Generator().manual_seed(args.seed + args.process_index),
        )
        loader = TrainerLoader(
            inner, virtual, self._cap_check(source) if has_sizes else None, column
        )
        loader.has_sizes = has_sizes
        return loader

    def _plan_for(self, dataset: Any, given: Mapping[str, Any], argument: str) -> Planned:
        """Plan a dataset's batches. `argument` is the user's name for the options."""
        options = self._completed(dataset, given)
        column, virtual = options.get("column"), self._virtual_tokens(dataset, options)
        # Sizes that a kind of trainer works out are right, though no sample shows them.
        is_measured = "sizes" in options and "sizes" not in given
        try:
            refuse_unknown_options(options, {*SAMPLER_OPTIONS, "sizes", "memory_limit"})
            if not (options.keys() & MEASURING or self._keeps_old_defaults(dataset)):
                _refuse_guessed_column(dataset)
            if options.get("memory_limit"):
                options = self._calibrated(dataset, options)
            options.pop("memory_limit", None)
            sizes = options.pop("sizes", dataset)
            if virtual.count:
                sizes, options = _sizes_with(virtual, sizes, options)
            sampler = DistributedBatchSampler(sizes, **options)
        except PlanError as error:
            raise PlanError(
                f"{error}\nWith EvenBatchTrainer, the sampler's arguments go into "
                f"{argument}={{...}}, and an array of sizes into its entry 'sizes'. For samples "
                "that are dicts of tokens, 'column': 'input_ids' will do."
            ) from error
        _refuse_fewer_sizes(len(view_of(sampler.plan).samples), dataset)
        return Planned(sampler, virtual, column, is_measured or callable(options.get("measure")))

    def _calibrated(self, dataset: Any, options: dict[str, Any]) -> dict[str, Any]:
        """Return the options with the sizes and a calibration. The model is measured only once."""
        for name in options.keys() & {"calibration", "groups", "shapes", "rows"}:
            raise PlanError(f"memory_limit cannot be measured beside {name}. Give max_total.")
        if _parallelism.is_sharded(self):
            raise PlanError("A sharded model cannot be measured on one rank. Give max_total.")
        reading = {
            name: options.pop(name) for name in ("column", "cache", "workers") if name in options
        }
        sizes = options.pop("sizes", None)
        if sizes is None:
            sizes = sizes_of(dataset, options.pop("measure", None), **reading)
        if multiple := options.pop("pad_to_multiple_of", None):  # a calibration does not round
            sizes = ceil_div(sizes, multiple) * multiple
        limit = bytes_in(options["memory_limit"])
        if self._calibration is None:
            stock_loader = super().get_test_dataloader(dataset)
            self._calibration = self._calibration_of_model(
                stock_loader, sizes, limit, options.get("padded")
            )
        found = calibration.with_limit(self._calibration, limit)
        return options | {"sizes": sizes, "calibration": found}

    def _calibration_of_model(
        self, stock_loader: Any, sizes: Any, limit: int, padded: Any
    ) -> Calibration:
        """Measure the memory of a few dozen batches, and return which fit into `limit` bytes."""
        model: Any = self.model

        def loss_of(batch: Any) -> Any:
            model.train()  # `calibrate_model` puts the mode back
            with self.accelerator.autocast():
                return sum(self._terms_without_training(batch).values())

        dataset, collate = stock_loader.dataset, stock_loader.collate_fn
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


def _sizes_with(
    virtual: VirtualTokens, given: Any, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return a dataset's sizes with the virtual tokens, and the options that are not used up."""
    sizes, options, _ = plan_arguments(given, options.pop("measure", None), options, None, 1)
    columns = {name: column.astype(np.int64) for name, column in as_columns(sizes).items()}
    return virtual.with_them(
        columns if isinstance(sizes, Mapping) else columns.popitem()[1]
    ), options


def _measured_with(virtual: VirtualTokens, measure: Callable[[Any], Any], sample: Any) -> Any:
    return virtual.with_them(measure(sample))


def has_cap(options: Mapping[str, Any]) -> bool:
    """Return whether the options limit a batch's size, and not only its count."""
    return any(options.get(name) for name in ("max_total", "calibration", "memory_limit"))


def columns_of(dataset: Any) -> Any:
    """Return the names of a Hugging Face dataset's columns, or none for any other dataset."""
    return getattr(dataset, "column_names", None) or ()

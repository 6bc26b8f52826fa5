"""From a Trainer's `batching` to its samplers, streams and loaders."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping
from operator import length_hint
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import Trainer

from ... import calibration
from ...calibration import Calibration
from ...planning import bytes_in, ceil_div
from ...sampler import DistributedBatchSampler, cursor_of
from ...serving import MEASURING, SAMPLER_OPTIONS, loader_like, refuse_unknown_options
from ...sizes import fields_sizes, is_stream, sizes_of
from ...streaming import Stream, progress_of
from ...support import PlanError
from .._accumulation import refuse_accumulation
from .._packed_rows import PackedCollator
from .._patching import replaced
from ..accelerate._prepare import data_parallel_ranks, unshared
from . import _parents
from ._loaders import FirstSamples, PlanLoader, StreamLoader, TrainerLoader

RANKS = {"num_replicas", "rank", "process_group"}
_OF_STREAMS = set(inspect.signature(Stream).parameters) - {"source"}


class BatchingTrainer(Trainer):
    """Makes a loader for any of its datasets.

    A subclass for another kind of trainer overrides `_padding` and `_measuring`.
    """

    _batching: dict[str, Any]
    _spot_check: bool
    _replace_batches: bool
    _lowered: dict[str, Any]  # options that take the user's place, after running out of memory
    _calibration: Calibration | None = None
    _planned: tuple[Any, Any, DistributedBatchSampler] | None = None  # dataset, settings, sampler

    def _padding(self) -> dict[str, Any]:
        """Return `padded` and `pad_to_multiple_of`, if this trainer knows its collator."""
        return {}

    def _measuring(self, dataset: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the option that gives a dataset's sizes, for a user who has given none."""
        if self._is_streamed(dataset):
            return {"column": "input_ids"}
        name = self.args.length_column_name
        return {"column": name} if name in columns_of(dataset) else {}

    def _completed(self, dataset: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the user's options for a dataset, with all that they leave to the trainer."""
        options = dict(options)
        # A calibration brings its own `padded`.
        if options.get("padded") is not False and "calibration" not in options:
            options = self._padding() | options
        if not options.keys() & MEASURING:
            options |= self._measuring(dataset, options)
        if not options.keys() & RANKS:
            options["num_replicas"], options["rank"] = data_parallel_ranks(self.accelerator)
        cap, columns = options.get("max_total"), options.get("column")
        if isinstance(columns, list) and cap and not isinstance(cap, Mapping):
            options["max_total"] = dict.fromkeys(columns, cap)
        return options

    @property
    def _was_loaded_sharded(self) -> bool:
        """Whether `from_pretrained` has sharded the model, by a `distributed_config`."""
        return getattr(self, "is_distributed_loading_by_transformers", False)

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

    @property
    def batch_sampler(self) -> DistributedBatchSampler:
        """The sampler of the training batches, for the present dataset and arguments."""
        dataset: Any = self.train_dataset
        options = self._training_options()
        count = length_hint(dataset)  # a list may have grown
        settings = options["seed"], options["accumulation_steps"], self._lowered, count
        if not self._planned or self._planned[0] is not dataset or self._planned[1] != settings:
            self._planned = dataset, settings, self._sampler_for(dataset, options, "batching")
        return self._planned[2]

    def _training_loader(self) -> TrainerLoader:
        """Return a loader of the training set, after checking that it may replace the stock one."""
        _parents.refuse_named_sets(self.train_dataset)
        _parents.refuse_data_parallel(self)
        if not self._replace_batches:
            _parents.check_kind(self, self._batching)
            _parents.check_parallelism(self)
        rows = self._batching.get("rows")
        if self._is_streamed(self.train_dataset):
            collate = self._get_collator_with_removed_columns(self.data_collator, "training")
            options, workers = self._training_options(), self.args.dataloader_num_workers
            collate = self._with_rows(collate, rows)
            return self._stream_loader(self.train_dataset, options, collate, workers)
        # The Trainer's own loader has the dataset and the collator with unused columns removed.
        stock_loader = super().get_train_dataloader()
        if not self._replace_batches:
            _parents.check_sampler(self, stock_loader)
        collate = self._with_rows(stock_loader.collate_fn, rows)
        return self._plan_loader(stock_loader, self.batch_sampler, collate, self._spot_check)

    def _with_rows(self, collate: Any, rows: int | None) -> Any:
        """Tell a `PackedCollator` the plan's rows, unless it has been told."""
        collator: Any = self.data_collator
        if isinstance(collator, PackedCollator) and rows and rows > 1 and not collator.rows:
            return dataclasses.replace(collator, rows=rows)
        return collate

    def _plan_loader(
        self, stock_loader: Any, sampler: Any, collate: Any, spot_check: bool
    ) -> PlanLoader:
        """Return a loader that loads as the Trainer's own does, but the batches of `sampler`."""
        dataset = stock_loader.dataset
        inner = loader_like(stock_loader, dataset, batch_sampler=sampler, collate_fn=collate)
        loader = PlanLoader(unshared(self.accelerator, inner), "step", spot_check=spot_check)
        loader.collate_fn = collate
        return loader

    def _stream_loader(
        self, source: Any, options: Mapping[str, Any], collate: Any, workers: int
    ) -> StreamLoader:
        """Return a loader of `source`, as a `Stream` under these options."""
        if isinstance(source, Stream):
            raise PlanError("Pass the source as train_dataset, and Stream's options as batching.")
        if options.get("remainder") == "uneven":
            raise PlanError("The Trainer's ranks need equal steps. Remove remainder='uneven'.")
        options, args = self._completed(source, options), self.args
        column = options.pop("column", None)
        measure = options.pop("measure", None) or functools.partial(fields_sizes, column)
        first = FirstSamples(measure, collate)
        try:
            refuse_unknown_options(options, _OF_STREAMS)
        except PlanError as error:
            raise PlanError(
                f"For a streamed dataset, batching has Stream's options. {error}"
            ) from None
        stream: Any = Stream(source, measure=first.measure, **options)
        recipe = progress_of(stream).recipe
        first.options = recipe.options()
        first.carriers = recipe.lookahead + first.options.accumulation_steps
        inner: Any = DataLoader(
            stream,
            batch_size=None,
            collate_fn=first.collate,
            num_workers=workers,
            prefetch_factor=args.dataloader_prefetch_factor if workers else None,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            # With its own generator, starting an epoch leaves the dropout's random numbers alone.
            generator=torch.Generator().manual_seed(args.seed + args.process_index),
        )
        loader = StreamLoader(inner)
        loader.collate_fn, loader.first = collate, first
        return loader

    def _sampler_for(self, dataset: Any, given: Mapping[str, Any], argument: str) -> Any:
        """Plan a dataset's batches. `argument` is the user's name for the options."""
        options = self._completed(dataset, given)
        # Sizes that a kind of trainer works out are right, though no sample shows them.
        is_measured = "sizes" in options and "sizes" not in given
        try:
            refuse_unknown_options(options, {*SAMPLER_OPTIONS, "sizes", "memory_limit"})
            if options.get("memory_limit"):
                options = self._calibrated(dataset, options)
            options.pop("memory_limit", None)
            sampler = DistributedBatchSampler(options.pop("sizes", dataset), **options)
        except PlanError as error:
            raise PlanError(
                f"{error}\nWith EvenBatchTrainer, the sampler's arguments go into "
                f"{argument}={{...}}, and an array of sizes into its entry 'sizes'."
            ) from error
        cursor_of(sampler).provenance.measured |= is_measured
        return sampler

    def _calibrated(self, dataset: Any, options: dict[str, Any]) -> dict[str, Any]:
        """Return the options with the sizes and a calibration. The model is measured only once."""
        for name in options.keys() & {"calibration", "groups", "shapes", "rows"}:
            raise PlanError(f"memory_limit cannot be measured beside {name}. Give max_total.")
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or self._was_loaded_sharded:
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
            self._calibration = self._measured(stock_loader, sizes, limit, options.get("padded"))
        found = calibration.with_limit(self._calibration, limit)
        return options | {"sizes": sizes, "calibration": found}

    def _measured(self, stock_loader: Any, sizes: Any, limit: int, padded: Any) -> Calibration:
        """Run a few dozen batches through the training loss."""
        model: Any = self.model

        def loss_of(batch: Any) -> Any:
            model.train()
            with self.accelerator.autocast():
                return self._loss_aside(model, batch, None)

        dataset, collate = stock_loader.dataset, stock_loader.collate_fn
        return calibration.calibrate_model(
            model, loss_of, dataset, collate, limit, sizes=sizes, padded=bool(padded)
        )

    @contextlib.contextmanager
    def _counting_alone(self) -> Iterator[None]:
        """Make the Trainer count a batch's labels, and scale its loss, as a single process does.

        It would add the count up over all processes, and then divide it by those that share a
        replica under tensor parallelism. Our weights know the replicas. With one GPU for each
        process, an evaluation does not split its batches by `nn.DataParallel` either.
        """
        with (
            replaced(self.args, average_tokens_across_devices=False),
            replaced(self.args, _n_gpu=min(self.args.n_gpu, 1)),
            replaced(self, get_tp_size=lambda: 1),
        ):
            yield

    def _loss(self, model: Any, inputs: Any, count: Any) -> Any:
        """Return a batch's loss as if it were a whole step on a single rank.

        `count` is passed on as `num_items_in_batch`. TRL would divide a router's loss by the
        batches of the step, which our weights do.
        """
        if count is not None:
            count = torch.as_tensor(count, device=self.args.device)
        with self._counting_alone(), replaced(self, current_gradient_accumulation_steps=1):
            return self.compute_loss(model, inputs, num_items_in_batch=count)

    _is_aside = False  # the loss is being tried or measured, or is that of a filler

    def _loss_aside(self, model: Any, batch: Any, count: int | None) -> Any:
        """Return the loss of a batch that is not trained on, and keep it out of any figures."""
        if count is None and self.compute_loss_func is not None:
            count = 1  # such a function is always handed one
        # TRL's trainers append to `_metrics` in every call.
        figures = {"_metrics": copy.deepcopy(self._metrics)} if hasattr(self, "_metrics") else {}
        with (
            replaced(self, _is_aside=True, **figures),
            self.compute_loss_context_manager(),  # type: ignore[no-untyped-call,unused-ignore]
        ):
            return self._loss(model, self._prepare_inputs(dict(batch)), count).mean()


def has_cap(options: Mapping[str, Any]) -> bool:
    """Return whether the options limit a batch's size, and not only its count."""
    return any(options.get(name) for name in ("max_total", "calibration", "memory_limit"))


def columns_of(dataset: Any) -> Any:
    """Return the names of a Hugging Face dataset's columns, or none for any other dataset."""
    return getattr(dataset, "column_names", None) or ()

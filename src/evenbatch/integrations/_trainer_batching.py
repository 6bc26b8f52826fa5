"""From a Trainer's `batching` to its samplers."""

import inspect
from collections.abc import Mapping
from typing import Any

from transformers import Trainer

from ..sampler import DistributedBatchSampler, cursor_of
from ..streaming import Stream
from ..support import CAP_DECIDES, PlanError
from ._trainer_stream import measure_of
from .accelerate import data_parallel_ranks

LOADER_OPTIONS = (
    "collate_fn",
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "worker_init_fn",
    "multiprocessing_context",
)
_RANKS = {"num_replicas", "rank", "process_group"}
MEASURING = {"sizes", "measure", "column"}
# What holds for any dataset, and does not depend on the order of training.
_FOR_EVALUATION = _RANKS | {"measure", "column", "workers", "calibration", "max_total"}
_FOR_EVALUATION |= {"max_samples", "padded", "pad_to_multiple_of"}


class SamplingTrainer(Trainer):
    """Makes a sampler for any of its datasets."""

    _batching: dict[str, Any]

    def _default_batching(self) -> dict[str, Any]:
        """What a kind of trainer knows of its own collator."""
        return {}

    def _sizes_in(self, dataset: Any) -> Any:
        """The sizes, where a kind of trainer has its own way to tell them."""
        return None

    def _stream_of(self, source: Any) -> Stream:
        options = for_training(self._own_batching(), self.args)
        if isinstance(source, Stream):
            raise PlanError("Pass the source as train_dataset, and Stream's options as batching.")
        if options.get("remainder") == "uneven":
            raise PlanError("The Trainer's ranks need equal steps. Remove remainder='uneven'.")
        if not options.keys() & _RANKS:
            options["num_replicas"], options["rank"] = data_parallel_ranks(self.accelerator)
        column = options.pop("column", None)
        options.setdefault("measure", measure_of(column) if column else self._measure())
        try:
            inspect.signature(Stream).bind(source, **options)
        except TypeError as error:
            raise PlanError(
                f"For a streamed dataset, batching has Stream's options: {error}."
            ) from None
        return Stream(source, **options)

    def _measure(self) -> Any:
        """Of one sample of a stream."""
        return measure_of("input_ids")

    def _own_batching(self) -> dict[str, Any]:
        defaults = self._default_batching()
        if self._batching.get("padded") is False or "calibration" in self._batching:
            defaults = {}
        return defaults | self._batching

    def _sampler_for(self, dataset: Any, options: dict[str, Any], name: str) -> Any:
        if not options.keys() & _RANKS:
            options["num_replicas"], options["rank"] = data_parallel_ranks(self.accelerator)
        own = None if options.keys() & MEASURING else self._sizes_in(dataset)
        if own is not None:
            options["sizes"] = own
        stored = getattr(dataset, "column_names", None) or ()
        if self.args.length_column_name in stored and not options.keys() & MEASURING:
            options["column"] = self.args.length_column_name
        try:
            sampler = DistributedBatchSampler(options.pop("sizes", dataset), **options)
        except PlanError as error:
            raise PlanError(
                f"{error}\nWith EvenBatchTrainer, the sampler's arguments go into "
                f"{name}={{...}}, and an array of sizes into its entry 'sizes'."
            ) from error
        cursor_of(sampler).provenance.measured |= own is not None
        return sampler


def for_training(batching: Mapping[str, Any], args: Any) -> dict[str, Any]:
    if "accumulation_steps" in batching:
        raise PlanError("Set gradient_accumulation_steps, not batching's accumulation_steps.")
    accumulated = args.gradient_accumulation_steps
    if batching.get("global_batch_size") and batching.get("max_total") and accumulated > 1:
        raise PlanError(f"{CAP_DECIDES} Leave gradient_accumulation_steps at 1.")
    seed = args.seed if args.data_seed is None else args.data_seed
    return {"seed": seed, **batching, "accumulation_steps": accumulated}


def for_evaluation(
    batching: Mapping[str, Any], own: Mapping[str, Any], args: Any, singly: bool
) -> dict[str, Any]:
    """The training cap, or else the Trainer's count. With `singly`, a batch is one sample."""
    options = {name: value for name, value in batching.items() if name in _FOR_EVALUATION}
    if isinstance(cost := batching.get("cost"), str) or callable(cost):
        options["cost"] = cost
    if own.keys() & MEASURING:
        options = {name: value for name, value in options.items() if name not in MEASURING}
    options |= {**own, "shuffle": False}
    if options.get("max_total") or options.get("calibration"):
        return options | {"oversize": "alone"} | ({"max_samples": 1} if singly else {})
    count = options.pop("max_samples", None) or args.eval_batch_size
    return {"batch_size": count} | options | ({"batch_size": 1} if singly else {})

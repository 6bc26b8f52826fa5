"""How the libraries of streams split their data, seed it and count epochs.

litData and MosaicML's streaming only need to be told the epoch. Hugging Face's datasets, WebDataset
and lhotse build a source from nested parts. Some parts count the passes over them, and some shuffle
by the clock. Neither would survive a restart, or workers that start anew. So a pass reads a copy,
whose counts and seeds follow from the stream's own.

Words used here:

- A *part* is one of the nested objects that such a source is built of.
- A *stage* is an entry of a WebDataset's `pipeline`, and a *step* is a link of Hugging Face's chain
  of iterables. Neither has to do with an optimiser's step.
- A *mixer* is a part that draws its samples from several sources.
- A *pass* is one iteration over the stream.
"""

import functools
import inspect
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..planning import derive
from ..support import PlanError, attributes_of, is_a

# The attributes in which a part of WebDataset or lhotse holds the parts before it.
_LIST_ATTRIBUTES = ("pipeline", "datasets", "iterators")
_SINGLE_ATTRIBUTES = ("iterator", "cuts", "source")
# For each class that counts passes: its attribute, and the value of that before the first pass.
_COUNTERS = {
    "detshuffle": ("epoch", -1),
    "ResampledShards": ("epoch", -1),
    "LazySharIterator": ("epoch", 0),
    "LazyIteratorChain": ("num_iters", 0),
}
_DRAWN_SEEDS = ("trng", "randomized")  # lhotse's words for a seed that it draws itself
_SEED_RANGE = 1 << 31
_TELLING_ROWS = 64  # of a shuffled dataset, which show how it was shuffled


class PassSeed(NamedTuple):
    """What the random numbers of one pass follow from.

    Attributes:
        epoch: None until the user sets one.
        rank, worker: 0 where all of them must read the same.
    """

    epoch: int | None
    key: int
    rank: int = 0
    worker: int = 0


def is_hugging_face(source: Any) -> bool:
    """Return whether this is Hugging Face's `IterableDataset`."""
    return is_a(source, "datasets", "IterableDataset")


def is_mosaic(source: Any) -> bool:
    """Return whether this is MosaicML's `StreamingDataset`."""
    return is_a(source, "streaming", "StreamingDataset")


def _litdata_parts(source: Any) -> list[Any]:
    """Return litData's `StreamingDataset`s that the source is, or mixes."""
    if is_a(source, "litdata.utilities.base", "_BaseStreamingDatasetWrapper"):
        return [part for dataset in source._datasets for part in _litdata_parts(dataset)]
    return [source] if is_a(source, "litdata", "StreamingDataset") else []


def tell_epoch(source: Any, epoch: int, sees_workers: bool) -> None:
    """Set the epoch of litData's or Mosaic's dataset, whose own count a restart would lose.

    Any other source is left alone. `sees_workers` says whether the source is told that it runs in a
    loader worker. Mosaic's must be, so this raises `PlanError` otherwise.
    """
    if _litdata_parts(source):
        source.set_epoch(epoch + 1)  # it counts from 1
    elif is_mosaic(source):
        if not sees_workers:
            raise PlanError(
                "MosaicML's StreamingDataset shares its samples out among the loader's workers "
                "itself. Pass the dataset as the source, or pass splits_workers=True."
            )
        source.next_epoch = epoch


def has_shuffle_buffer(source: Any) -> bool:
    """Return whether this is a Hugging Face dataset whose state leaves samples out."""
    return any("BufferShuffled" in type(step).__name__ for step in _hugging_face_steps(source))


def splits_workers(source: Any) -> bool:
    """Return whether the source is known to give each loader worker its own part."""
    always_splits = is_hugging_face(source) or is_mosaic(source) or bool(_litdata_parts(source))
    return always_splits or _splits(source, "split_by_worker")


def splits_ranks(source: Any) -> bool:
    """Return whether the source is known to give each rank its own part."""
    if is_hugging_face(source):
        # `datasets.distributed.split_dataset_by_node` sets this attribute.
        return getattr(getattr(source, "_distributed", None), "world_size", 1) > 1
    if is_mosaic(source):
        return bool(source._parallel_rank_world.num_ranks > 1)
    if parts := _litdata_parts(source):
        return any(part.distributed_env.world_size > 1 for part in parts)
    return _splits(source, "split_by_node")


def split_workers_in_0_2(source: Any) -> bool:
    """Return `splits_workers` as release 0.2 had it, which knew no mixers and no lhotse."""
    if is_a(source, "webdataset", "DataPipeline"):
        return any(map(split_workers_in_0_2, source.pipeline))
    return is_hugging_face(source) or getattr(source, "__name__", "") == "split_by_worker"


def changes_by_itself(source: Any) -> bool:
    """Return whether each pass over the source would differ, without any `set_epoch`."""
    if is_mosaic(source) or _litdata_parts(source):
        return True
    # A part has changes for a pass only if it counts passes, or draws its own random numbers.
    any_seed = PassSeed(epoch=1, key=0)
    return any(_changes_for_pass(part, any_seed, key=0) for part in _parts_of(source))


def seeds_before_split(source: Any) -> list[Any]:
    """Return the seeds that decide which samples each rank gets, and so must agree."""
    if not splits_ranks(source):
        return []
    if is_mosaic(source):
        return [source.shuffle_seed] if source.shuffle else []
    if parts := _litdata_parts(source):
        return [part.seed for part in parts if part.shuffle]
    if is_hugging_face(source):
        return _hugging_face_seeds(source)
    return _seeds_of_parts(source)


def _hugging_face_seeds(source: Any) -> list[int]:
    """Return digests of the generators that decide a rank's samples of a split dataset."""
    # A mixer's draws decide only where ranks take turns by the sample, and not by the shard.
    split = vars(source)["_distributed"]
    strategy = getattr(split, "strategy", "auto")
    if strategy == "auto":
        by_sample = source.n_shards % split.world_size != 0
    else:
        by_sample = strategy == "examples"
    return [
        derive(str(step.generator.bit_generator.state))
        for step in _hugging_face_steps(source)
        if hasattr(step, "generator") and (by_sample or "Shuffled" in type(step).__name__)
    ]


def _seeds_of_parts(source: Any) -> list[Any]:
    """Return the seeds with which lhotse or WebDataset shuffles before it splits by rank."""
    seeds = []
    for part in _parts_of(source):
        attributes = attributes_of(part)
        # lhotse's reader of Shar files shuffles its shards and splits them itself.
        if attributes.get("split_for_dataloading") and attributes.get("shuffle_shards"):
            seeds.append(attributes["seed"])
        # In WebDataset, the seed of any stage before the split counts.
        stages = attributes.get("pipeline", [])
        for number, stage in enumerate(stages):
            if _has_stage(stages[number + 1 :], "split_by_node"):
                seeds.append(_options_of(stage).get("seed"))
    return [seed for seed in seeds if seed is not None]


def shuffles_behind(open_shard: Any) -> list[int]:
    """Return digests of the shuffles of the Hugging Face datasets that a function reads from.

    Ranks that have shuffled otherwise would cut other shards, which overlap.
    """
    digests = []
    for value in _values_behind(open_shard):
        # A shuffled `Dataset` keeps its table, and lists the order of the rows in `_indices`.
        if is_a(value, "datasets", "Dataset") and value._indices is not None:
            digests.append(derive(*value._indices.column(0)[:_TELLING_ROWS].to_pylist()))
        for step in _hugging_face_steps(value):
            if hasattr(step, "generator") and "Shuffled" in type(step).__name__:
                digests.append(derive(str(step.generator.bit_generator.state)))
    return digests


def what_tells_apart(shard: Any) -> list[Any] | None:
    """Return the length and the first row of a table, or the files of a streamed dataset.

    Such objects show nothing of their data in their attributes. For any other it returns None.
    """
    if is_a(shard, "datasets", "Dataset"):
        # After a shuffle or a selection, `_indices` says which row of the table comes first.
        rows = shard._indices.column(0)[:1].to_pylist() if shard._indices else [0]
        return [len(shard), *shard.data.slice(*rows, 1).to_pylist()]
    if is_a(shard, "pyarrow", "Table") or is_a(shard, "pyarrow", "RecordBatch"):
        return [len(shard), *shard.slice(0, 1).to_pylist()]
    if is_a(shard, "pandas", "DataFrame") or is_a(shard, "polars", "DataFrame"):
        return [len(shard), *shard.head(1).to_numpy().tolist()]
    if is_hugging_face(shard):
        return [
            value
            for step in _hugging_face_steps(shard)
            for value in vars(step).get("kwargs", {}).values()
        ]
    return None


def _values_behind(function: Any) -> list[Any]:
    """Return the objects that a callable can reach without its arguments, to find datasets there.

    Those are a partial's arguments, an object's attributes, or a function's defaults and the outer
    variables that it names.
    """
    if isinstance(function, functools.partial):
        return [*_values_behind(function.func), *function.args, *function.keywords.values()]
    if inspect.ismethod(function):
        return [function.__self__, *attributes_of(function.__self__).values()]
    if inspect.isfunction(function):
        closure = inspect.getclosurevars(function)
        return [
            *closure.nonlocals.values(),
            *closure.globals.values(),
            *(function.__defaults__ or ()),
        ]
    return [*attributes_of(function).values()]


def is_known(source: Any) -> bool:
    """Return whether `copy_for_pass` knows how this source counts and draws."""
    return is_hugging_face(source) or bool(_library_classes(source))


def copy_for_pass(source: Any, pass_seed: PassSeed) -> Any:
    """Return a copy whose parts count and draw by `pass_seed`, or an unknown source as it is.

    The copy is made part by part, and each part gets a key of its own. The user's source is not
    changed.
    """
    if is_hugging_face(source):
        # It would start from a loaded state in later passes too. And its epoch is in shared
        # memory, where two workers would both add to it.
        return _copy_with(source, {"_epoch": source.epoch})
    if not _library_classes(source):
        return source
    # Set this part's own count and seed.
    key = derive(pass_seed.key, pass_seed.rank, pass_seed.worker)
    changes = _changes_for_pass(source, pass_seed, key)
    attributes = attributes_of(source)
    # Replace the parts that it reads from by copies, whether it holds them singly or in a list.
    for name in attributes.keys() & _SINGLE_ATTRIBUTES:
        changes[name] = copy_for_pass(
            attributes[name], pass_seed._replace(key=derive(pass_seed.key, name))
        )
    for name in attributes.keys() & _LIST_ATTRIBUTES:
        parts = list(attributes[name])
        changes[name] = []
        for number, part in enumerate(parts):
            # Only in a pipeline does a part feed those after it, which may split its samples.
            later = parts[number + 1 :] if name == "pipeline" else []
            changes[name].append(copy_for_pass(part, _seed_of_stage(later, pass_seed, number)))
    return _copy_with(source, changes)


def _seed_of_stage(later: list[Any], pass_seed: PassSeed, number: int) -> PassSeed:
    """Return the seed of the inner part of this number, given the stages that come `later`.

    If one of those splits by rank or by worker, all ranks or workers must bring it the same
    samples. The seed then does not depend on the rank, or on the worker.
    """
    rank = 0 if _has_stage(later, "split_by_node") else pass_seed.rank
    worker = 0 if _has_stage(later, "split_by_worker") else pass_seed.worker
    return PassSeed(pass_seed.epoch, derive(pass_seed.key, number), rank, worker)


def _changes_for_pass(part: Any, pass_seed: PassSeed, key: int) -> dict[str, Any]:
    """Return the attributes that take the place of one part's own count and seed.

    The count of passes becomes what it would be after `epoch` passes. A seed that the part would
    draw itself comes from `key`. The result is empty if the part neither counts nor draws.
    """
    attributes = attributes_of(part)
    classes = _library_classes(part)
    epoch = pass_seed.epoch or 0
    changes: dict[str, Any] = {}
    # Set its count of passes.
    for kind in classes & _COUNTERS.keys():
        name, first = _COUNTERS[kind]
        # lhotse's parts use their count only if they are set to shuffle.
        if attributes.get("shuffle_iters", attributes.get("shuffle_shards", True)):
            changes[name] = first + epoch
    # Replace a seed that it would draw itself, and a generator that would run on between passes.
    if "ResampledShards" in classes and not attributes["deterministic"]:
        changes |= {"deterministic": True, "seed": key}
    if isinstance(attributes.get("seed"), str) and attributes["seed"] in _DRAWN_SEEDS:
        changes["seed"] = key % _SEED_RANGE
    if "LazyShuffler" in classes and isinstance(attributes["rng"], random.Random):
        changes["rng"] = _generator_for(attributes["rng"], epoch)
    # WebDataset's `shuffle` stage holds its function in `f`, and that one's arguments in `kw`.
    if "FilterFunction" in classes and getattr(attributes["f"], "__name__", "") == "_shuffle":
        options = attributes["kw"]
        if isinstance(options.get("rng"), random.Random):
            changes["kw"] = options | {"rng": _generator_for(options["rng"], epoch)}
        elif options.get("seed") is None and options.get("rng") is None:
            changes["kw"] = options | {"seed": key}
    return changes


def _generator_for(generator: random.Random, epoch: int) -> random.Random:
    """Return a copy of a part's generator, which gives other numbers in each epoch.

    In epoch 0 it gives the numbers that the user's would. A `SystemRandom` has no state to copy, so
    the epoch alone seeds its stand-in.
    """
    copied = random.Random(epoch)
    if not isinstance(generator, random.SystemRandom):
        copied.setstate(generator.getstate())
    if epoch:
        copied.seed(derive(copied.getrandbits(64), epoch))
    return copied


def _splits(part: Any, splitter: str) -> bool:
    """Return whether a part of WebDataset or lhotse gives each worker or rank its own samples.

    Args:
        splitter: WebDataset's function for that, "split_by_worker" or "split_by_node".
    """
    attributes = attributes_of(part) if _library_classes(part) else {}
    if "pipeline" in attributes:  # one stage that splits is enough
        return any(_splits(stage, splitter) for stage in attributes["pipeline"])
    if earlier := _inner_parts(part):  # a mixer splits only if all its sources do
        return all(_splits(each, splitter) for each in earlier)
    # Each reader of resampled shards draws its own, so it needs no split.
    draws_its_own = "ResampledShards" in _library_classes(part)
    return (
        draws_its_own
        or bool(attributes.get("split_for_dataloading"))
        or _has_stage([part], splitter)
    )


def _has_stage(stages: list[Any], name: str) -> bool:
    """Return whether one of these stages of WebDataset is the function of this name."""
    return any(getattr(stage, "__name__", "") == name for stage in stages)


def _options_of(stage: Any) -> dict[str, Any]:
    """Return the arguments of a stage of WebDataset, be it an object or a function."""
    attributes = attributes_of(stage)
    return dict(attributes.get("kw", attributes))


def _library_classes(part: Any) -> set[str]:
    """Return the names of an object's class and bases that are WebDataset's or lhotse's."""
    classes = type(part).__mro__
    return {
        cls.__name__ for cls in classes if cls.__module__.startswith(("webdataset.", "lhotse."))
    }


def _inner_parts(part: Any) -> list[Any]:
    """Return the parts that a part of WebDataset or lhotse reads from directly."""
    attributes = attributes_of(part) if _library_classes(part) else {}
    listed = [each for name in _LIST_ATTRIBUTES for each in attributes.get(name, ())]
    return listed + [
        attributes[name] for name in _SINGLE_ATTRIBUTES if _library_classes(attributes.get(name))
    ]


def _parts_of(source: Any) -> Iterator[Any]:
    """Yield a source of WebDataset or lhotse, and all parts within it. Any other has none."""
    if _library_classes(source):
        yield source
        for part in _inner_parts(source):
            yield from _parts_of(part)


def _hugging_face_steps(source: Any) -> Iterator[Any]:
    """Yield each step of a Hugging Face pipeline. Any other source has none."""
    waiting = [source._ex_iterable] if is_hugging_face(source) else []
    while waiting:
        step = waiting.pop()
        yield step
        waiting += getattr(step, "ex_iterables", ())
        waiting += filter(None, [vars(step).get("ex_iterable")])


def _copy_with(part: Any, changes: dict[str, Any]) -> Any:
    """Return a shallow copy with these attributes. Hugging Face's `copy.copy` would share all."""
    copied = object.__new__(type(part))
    attributes_of(copied).update(attributes_of(part), **changes)
    return copied

"""Plain, slow statements of the guarantees, to hold plans against."""

import collections
import functools
import itertools
import warnings

import numpy as np

from evenbatch import Plan


def quiet_plan(sizes, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fillers")
        return Plan(sizes, **options)


def named(value):
    return value if isinstance(value, dict) else {} if value is None else {"size": value}


def total(sizes, name, batch, options):
    per = options.get("padded_per")
    multiple = 1 if name == per else options.get("pad_to_multiple_of", 1)
    lengths = [-(-int(named(sizes)[name][i]) // multiple) * multiple for i in batch]
    if per not in (None, name):
        return sum(int(sizes[per][i]) for i in batch) * max(lengths)
    return len(lengths) * max(lengths) if options.get("padded") and not per else sum(lengths)


def under_caps(sizes, batch, options):
    caps = named(options.get("max_total"))
    return all(total(sizes, name, batch, options) <= cap for name, cap in caps.items())


def rows_of(sizes, batch, options):
    """Each row takes the next samples for as long as they fit."""
    rows = [[]]
    for index in batch:
        if not under_caps(sizes, [*rows[-1], index], options):
            rows.append([])
        rows[-1].append(index)
    return rows


def in_bounds(sizes, batch, options):
    if options.get("rows"):
        enough = len(batch) >= options.get("min_samples", 1)
        return enough and len(rows_of(sizes, batch, options)) <= options["rows"]
    if (
        not options.get("min_samples", 1)
        <= len(batch)
        <= (options.get("max_samples") or len(batch))
    ):
        return False
    if not under_caps(sizes, batch, options):
        return len(batch) == 1 and options.get("oversize") == "alone"
    floors = named(options.get("min_total"))
    return all(total(sizes, name, batch, options) >= floor for name, floor in floors.items())


def count_of(sizes):
    return len(next(iter(named(sizes).values())))


def ways(sizes, options):
    """Every (batches, samples dropped) that some grouping within the bounds has."""

    @functools.cache
    def solve(left):
        if not left:
            return {(0, 0)}
        found = {(batches, dropped + 1) for batches, dropped in solve(left[1:])}
        for others in range(len(left)):
            for mates in itertools.combinations(left[1:], others):
                if in_bounds(sizes, (left[0], *mates), options):
                    rest = tuple(i for i in left[1:] if i not in mates)
                    found |= {(batches + 1, dropped) for batches, dropped in solve(rest)}
        return found

    skip = options.get("oversize") == "skip"
    indices = range(count_of(sizes))
    return solve(tuple(i for i in indices if not skip or under_caps(sizes, [i], options)))


def served(plan, sizes, options, epoch=0):
    """Check one epoch against every guarantee, and return each rank's real batches."""
    ranks, micro = options.get("num_replicas", 1), options.get("accumulation_steps", 1)
    real, lengths = [], []
    for rank in range(ranks):
        batches = [batch.tolist() for batch in plan.batches(epoch=epoch, rank=rank)]
        weights = plan.loss_weights(epoch=epoch, rank=rank)
        assert len(weights) == len(batches)
        for batch in batches:
            assert in_bounds(sizes, batch, options), batch
            assert len(batch) <= options.get("batch_size", len(batch))
        step = plan.num_steps // 2
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "start_step goes on")
            tail = plan.batches(epoch=epoch, rank=rank, start_step=step)
        assert [batch.tolist() for batch in tail] == batches[step * micro :]
        real.append([batch for batch, weight in zip(batches, weights, strict=True) if weight > 0])
        lengths.append(len(batches))
    if options.get("remainder") == "uneven":
        assert max(lengths) - min(lengths) <= 1
        assert -(-max(lengths) // micro) == plan.num_steps
    else:
        assert lengths == [plan.num_steps * micro] * ranks
    seen = [i for batches in real for batch in batches for i in batch]
    left_out = plan.left_out(epoch).tolist()
    assert sorted(seen + left_out) == list(range(count_of(sizes)))
    if options.get("remainder") != "drop":
        assert all(not under_caps(sizes, [i], options) for i in left_out)
    stats = plan.stats(epoch)
    assert (stats.left_out, stats.steps) == (len(left_out), plan.num_steps)
    assert (stats.batches, stats.fillers) == (sum(lengths), sum(lengths) - sum(map(len, real)))
    assert stats.lower_bound <= stats.steps
    return real


def all_batches(plan, ranks=1, epoch=0):
    return [batch for rank in range(ranks) for batch in plan.batches(epoch=epoch, rank=rank)]


def repeats(first, second):
    """The share of the pairs of `first` that share a batch in `second` too."""
    batch_of = {int(i): number for number, batch in enumerate(second) for i in batch}
    again = pairs = 0
    for batch in first:
        together = np.unique([batch_of[int(i)] for i in batch], return_counts=True)[1]
        again += (together * (together - 1)).sum()
        pairs += len(batch) * (len(batch) - 1)
    return again / pairs


def reads(real, counts, chunks):
    """File reads if each worker of each rank has an LRU cache."""
    chunk_of, total = np.repeat(range(len(counts)), counts), 0
    workers = max(chunks.loader_workers, 1)
    for batches in real:
        for worker in range(workers):
            cache = collections.OrderedDict()
            for chunk in (chunk_of[i] for batch in batches[worker::workers] for i in batch):
                total += cache.pop(chunk, True)
                cache[chunk] = False
                if len(cache) > chunks.in_memory:
                    cache.popitem(last=False)
    return total


def heavy_tailed(count, seed=0, top=400):
    # The legacy generator's stream is frozen, so these sizes are the same in every NumPy.
    return np.random.RandomState(seed).lognormal(3, 0.9, count).clip(1, top).astype(np.int64)

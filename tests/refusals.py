"""Whether a refusal is deserved: by a conflict of options, or because a plain planner fails too.

The plain planner tries every grouping of a few samples, and packs more of them greedily.
"""

import itertools
import re

import numpy as np
from oracle import count_of, in_bounds, named, quiet_plan, total, under_caps, ways

from evenbatch import Plan, PlanError

SEARCHED = 8  # samples, up to which every grouping is tried
TRIED_EPOCHS = 16  # of a mixture, whose plan must work for the draws of every epoch
RELAXED = ("min_total", "min_samples", "remainder", "chunks")


def step_batches(options):
    return options["num_replicas"] * options["accumulation_steps"]


def step_samples(options):
    return options.get("global_batch_size") or options.get("batch_size", 0) * step_batches(options)


def least(options):
    return options.get("min_samples", 1)


def labels_of(sizes, options):
    """A number for each sample. Only equal ones may share a step."""
    labels = np.zeros(count_of(sizes), int) + options.get("groups", 0)
    if options.get("one_source_per_batch"):
        sources = options["sources"]
        labels = labels * len(sources) + np.repeat(np.arange(len(sources)), sources)
    return labels


def fitting(sizes, options):
    """Whether each sample is within the caps when it is alone."""
    return np.array([under_caps(sizes, [i], options) for i in range(count_of(sizes))])


def scheduled(sizes, options):
    return fitting(sizes, options) | (options.get("oversize") != "skip")


def has_nothing_to_draw(sizes, options):
    wanted, weights = scheduled(sizes, options), np.asarray(options.get("weights", 1))
    if "sources" not in options or "weights" not in options:
        return not (wanted * weights).any()
    parts = np.split(wanted, np.cumsum(options["sources"])[:-1])
    return not weights.any() or any(w and not p.any() for w, p in zip(weights, parts, strict=True))


def has_oversize(sizes, options):
    fits = fitting(sizes, options)
    return not fits.all() if "oversize" not in options else not scheduled(sizes, options).any()


def alone(sizes, name, options):
    return np.array([total(sizes, name, [i], options) for i in range(count_of(sizes))])


def has_lonely_sample(sizes, options):
    """Whether some sample exceeds a cap even with the smallest others as its company."""
    wanted = np.flatnonzero(scheduled(sizes, options))
    for name, cap in named(options["max_total"]).items():
        column = alone(sizes, name, options)
        small, large = wanted[column[wanted].argmin()], wanted[column[wanted].argmax()]
        if total(sizes, name, [large] + [small] * (least(options) - 1), options) > cap:
            return True
    return False


def sure_count(sizes, options):
    """How many samples fit a batch, whichever they are."""
    wanted, counts = np.flatnonzero(scheduled(sizes, options)), [options.get("max_samples", 10**9)]
    for name, cap in named(options["max_total"]).items():
        largest = alone(sizes, name, options)[wanted].max()
        if per := options.get("padded_per"):  # one sample's entries may meet another's length
            largest = total(sizes, name, wanted, options) // max(sizes[per][wanted].sum(), 1)
            largest *= sizes[per][wanted].max()
        counts.append(max(cap // max(largest, 1), 1))
    return min(counts)


def a_step_may_need_a_filler(sizes, options):
    """A step of large samples needs a turn for the last of them, in which some rank has none."""
    ranks, sure = options["num_replicas"], sure_count(sizes, options)
    counts = range(ranks, options["global_batch_size"] + 1)
    return options["remainder"] == "error" and any(
        -(-count // (sure * ranks)) * ranks * least(options) > count for count in counts
    )


def needs_a_filler(sizes, options):
    plan = quiet_plan(sizes, **options | {"remainder": "fill"})
    fillers = (plan.stats(epoch).fillers for epoch in range(TRIED_EPOCHS))
    return options["remainder"] == "error" and any(fillers)


def has_rare_part(sizes, options):
    """Whether the draws of some group or source are fewer than one an epoch."""
    relaxed = _relaxed_plan(sizes, options)
    epochs = [_parts(relaxed, sizes, options, epoch) for epoch in range(4 * TRIED_EPOCHS)]
    rare = len({*itertools.chain(*epochs)}) > min(map(len, epochs))
    return rare and (options["remainder"] != "fill" or options.keys() & set(RELAXED[:2]))


# What a message claims, and how to see from the arguments alone that it is so.
CONFLICTS = {
    "cannot give .* to each of a step's": (
        lambda _, o: o["global_batch_size"] < step_batches(o) * least(o)
    ),
    "is above max_samples": lambda _, o: least(o) > o["max_samples"],
    "is above batch_size": lambda _, o: least(o) > o["batch_size"],
    "is above max_total": lambda _, o: any(
        floor > o["max_total"].get(name, floor) for name, floor in o["min_total"].items()
    ),
    "would put the ranks out of step": (
        lambda s, o: o["remainder"] == "uneven" and np.ptp(labels_of(s, o)) > 0
    ),
    "samples exceed max_total": has_oversize,
    "nothing can be drawn|no sample to draw": has_nothing_to_draw,
    r"min_samples=\d is impossible under": has_lonely_sample,
    "large samples could need": a_step_may_need_a_filler,
    # Were any 2 × min_samples − 1 samples to fit a batch, any step could be cut.
    "A cut of every step": lambda s, o: "min_total" in o or sure_count(s, o) < 2 * least(o) - 1,
    "under the padded caps than": lambda _, o: (
        o["remainder"] == "error" and len(o["max_total"]) > 1
    ),
    "keeps to the chunks is not found": needs_a_filler,
    "would never be drawn": has_rare_part,
}


def is_deserved(refusal, sizes, options, unseen=None):
    """`unseen` are the samples that a restart has left, if the refusal is of those."""
    if unseen is not None and not _can_be_planned(
        [_split(unseen, sizes, options, [])], sizes, options
    ):
        return True
    for claim, holds in CONFLICTS.items():
        if re.search(claim, str(refusal)):
            return bool(holds(sizes, options))
    if unseen is not None:
        return False
    relaxed = _relaxed_plan(sizes, options)
    draws = any(options.get(name) is not None for name in ("num_samples", "weights", "sources"))
    epochs = [_parts(relaxed, sizes, options, e) for e in range(TRIED_EPOCHS if draws else 1)]
    return not _can_be_planned(epochs, sizes, options)


def advice_in(message):
    """The values of `remainder` and `oversize` that a message says to pass."""
    advice = re.findall(r"[Pp]ass (remainder|oversize)=([^.]*)", str(message))
    return [{name: value} for name, rest in advice for value in re.findall(r"'(\w+)'", rest)]


def is_allowed(sizes, options):
    """Whether the options go together, whether or not the samples then make a plan."""
    try:
        Plan(sizes, **options)
    except PlanError as refusal:
        return not str(refusal).startswith("With ")
    return True


def _relaxed_plan(sizes, options):
    """One that always exists. It tells what is drawn, and which widths there are."""
    kept = {name: value for name, value in options.items() if name not in RELAXED}
    return quiet_plan(sizes, **kept | {"num_replicas": 1, "accumulation_steps": 1})


def _parts(relaxed, sizes, options, epoch):
    pairs = zip(relaxed.loss_weights(epoch), relaxed.batches(epoch), strict=True)
    samples = [int(i) for weight, batch in pairs if weight for i in batch]
    widths = [shape[1] for shape in relaxed.shapes if isinstance(shape, tuple)]
    return _split(samples, sizes, options, widths)


def _split(samples, sizes, options, widths):
    labels, wanted, parts = labels_of(sizes, options), scheduled(sizes, options), {}
    lengths = named(sizes)[next(iter(options.get("max_total") or named(sizes)))]
    for i in samples:
        if wanted[i]:
            parts.setdefault((labels[i], np.searchsorted(widths, lengths[i])), []).append(i)
    return parts


def _can_be_planned(epochs, sizes, options):
    """Under "drop" some part needs a step, and else every part; as many in each epoch."""
    steps = {}
    for parts in epochs:
        for label, samples in parts.items():
            possible = _possible_steps(samples, sizes, options)
            steps[label] = steps.get(label, possible) & possible
    return (any if options["remainder"] == "drop" else all)(steps.values())


def _possible_steps(samples, sizes, options):
    """The numbers of steps that the plain planner finds for these samples."""
    each, remainder = step_batches(options), options["remainder"]
    if step_samples(options):
        return _counted_steps(len(samples), options)
    if "window" in options:  # its steps are filled by the entries alone, and cut afterwards
        per = options["padded_per"]
        options = options | {"max_total": {per: options["max_total"][per]}}
    by_row = {name: value for name, value in options.items() if name != "rows"}
    own = {name: column[samples] for name, column in named(sizes).items()}
    found = ways(own, by_row) if len(samples) <= SEARCHED else _greedy_ways(own, by_row)
    counts = {batches for batches, dropped in found if not dropped or remainder == "drop"}
    rows = options.get("rows", 1)
    if remainder == "drop":
        return set(range(1, max(counts) // (each * rows) + 1))
    if remainder == "error" or (remainder == "uneven" and rows > 1):
        return {count // (each * rows) for count in counts if count % (each * rows) == 0}
    return {-(-count // (each * rows)) for count in counts}


def _counted_steps(count, options):
    full, each = step_samples(options), step_batches(options)
    if options["remainder"] == "drop":
        return {count // full} - {0}
    steps = -(-count // full)
    batches = min(count // least(options), steps * each)
    enough = batches == steps * each or options["remainder"] != "error"
    holds_all = count <= batches * options.get("batch_size", count)
    return {steps} if enough and holds_all and batches > (steps - 1) * each else set()


def _greedy_ways(sizes, options):
    """First fit, from the largest sample down. Without a floor, batches may then be split."""
    column, batches = sizes[next(iter(options["max_total"]))], []
    loose = {name: value for name, value in options.items() if name not in RELAXED}
    for i in np.argsort(-column, kind="stable").tolist():
        room = next((batch for batch in batches if in_bounds(sizes, [*batch, i], loose)), None)
        batches.append([i]) if room is None else room.append(i)
    if not options.keys() & {"min_total", "min_samples"}:
        return {(count, 0) for count in range(len(batches), len(column) + 1)}
    kept = [batch for batch in batches if in_bounds(sizes, batch, options)]
    return {(len(kept), len(column) - sum(map(len, kept)))}

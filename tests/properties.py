"""Every guarantee, for one random combination of options.

`python tests/properties.py FIRST STOP` runs the cases with these seeds, and lists the failures.
"""

import collections
import itertools
import logging
import os
import sys
import time
import warnings

import numpy as np
from cases import arguments, job
from combinations import random_case
from oracle import count_of, in_bounds, named, reads, under_caps
from refusals import advice_in, is_allowed, is_deserved

from evenbatch import Plan, PlanError
from evenbatch.sampler import cursor_of
from evenbatch.serving import infos_of_pass

EPOCHS = 5
# Under a floor that few batches can meet, the plain planner finds a step, and ours does not.
KNOWN_MISSES = {225, 674}
QUESTIONS = [
    lambda sampler: None,
    lambda sampler: sampler.plan.stats(3),
    lambda sampler: next(iter(sampler), None),
    lambda sampler: (sampler.plan.heaviest_batches(), sampler.state_dict(), len(sampler)),
]


def check_case(seed):
    case = random_case(seed)
    sizes, options = arguments(case)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        try:
            plan = Plan(sizes, **options)
        except PlanError as refusal:
            assert is_deserved(refusal, sizes, options) != (seed in KNOWN_MISSES), refusal
            check_advice(refusal, sizes, options)
            return
        for message in [warning.message for warning in heard]:
            check_advice(message, sizes, options)
        check_epochs(plan, sizes, options, heard)
        check_restarts(case)


def check_advice(message, sizes, options):
    for advice in advice_in(message):
        assert is_allowed(sizes, options | advice), (message, advice)


def has_floor(options):
    return "min_total" in options or "min_samples" in options


def draws(options):
    return any(options.get(name) is not None for name in ("num_samples", "weights", "sources"))


def cuts_steps(options):
    return "max_total" in options and bool(options.keys() & {"global_batch_size", "window"})


def check_steps(passes, turns, sizes, options):
    """Hold each rank's pairs of weight and batch to the bounds, and return the real samples."""
    lengths = [len(mine) for mine in passes]
    assert max(lengths) - min(lengths) <= (options["remainder"] == "uneven")
    assert options["remainder"] == "uneven" or lengths[0] == sum(turns)
    for weight, batch in itertools.chain(*passes):
        assert in_bounds(sizes, batch, options), batch
        assert len(batch) <= options.get("batch_size", len(batch))
        assert weight > 0 or options["remainder"] == "fill" or cuts_steps(options)
    labels = [options["groups"]] if "groups" in options else []
    if options.get("one_source_per_batch"):
        labels.append(np.repeat(np.arange(len(options["sources"])), options["sources"]))
    for step in in_steps(passes, turns):
        assert 0 < len(real_samples(step)) <= options.get("global_batch_size", np.inf)
        held = [i for mine in step for _, batch in mine for i in batch]
        assert all(len(set(label[held])) == 1 for label in labels)
    return real_samples(passes)


def check_shapes(plan, passes, turns, sizes, options):
    """Every batch fits its shape, which is the same for a whole step."""
    assert len(plan.shapes) <= options.get("shapes", 0)
    for step in in_steps(passes, turns) if plan.shapes else ():
        batches = [batch for mine in step for _, batch in mine]
        shapes = [plan.shape_of({n: own[b] for n, own in named(sizes).items()}) for b in batches]
        assert all(shape == shapes[0] in plan.shapes for shape in shapes)


def in_steps(passes, turns):
    edges = itertools.pairwise(np.cumsum([0, *turns]))
    return [[mine[start:stop] for mine in passes] for start, stop in edges]


def passes_of(plan, options, epoch):
    return [
        list(zip(plan.loss_weights(epoch, rank), plan.batches(epoch, rank), strict=True))
        for rank in range(options["num_replicas"])
    ]


def check_steps_are_those_without_the_cap(plan, sizes, options, epoch):
    if "global_batch_size" not in options:
        return
    caps = ("max_total", "max_samples", "oversize", "shapes", "batch_overhead")
    uncapped = {name: value for name, value in options.items() if name not in caps}
    if options.get("oversize") == "skip" or (isinstance(sizes, dict) and "cost" not in options):
        return
    ours, theirs = (
        [
            sorted(real_samples(s))
            for s in in_steps(passes_of(p, options, epoch), p.batches_per_step(epoch))
        ]
        for p in (plan, Plan(sizes, **uncapped))
    )
    assert ours == theirs


def real_samples(passes):
    return [int(i) for weight, batch in itertools.chain(*passes) if weight for i in batch]


def check_epochs(plan, sizes, options, heard):
    count, lengths = count_of(sizes), set()
    skipped = [
        i
        for i in range(count)
        if options.get("oversize") == "skip" and not under_caps(sizes, [i], options)
    ]
    seen = np.zeros(count, int)
    for epoch in [*range(EPOCHS), 10**9 + 7]:
        passes, turns = passes_of(plan, options, epoch), plan.batches_per_step(epoch)
        real, left_out = check_steps(passes, turns, sizes, options), plan.left_out(epoch).tolist()
        lengths.add(len(turns) if cuts_steps(options) else tuple(map(len, passes)))
        assert len(turns) == plan.num_steps
        check_shapes(plan, passes, turns, sizes, options)
        assert options["remainder"] == "drop" or left_out == skipped
        stats = plan.stats(epoch)
        assert stats.fillers == sum(not weight for weight, _ in itertools.chain(*passes))
        assert stats.lower_bound <= stats.steps == plan.num_steps
        said = " ".join(str(warning.message) for warning in heard)
        if "repeats epoch 0" in said:
            assert has_floor(options) and cuts_steps(options)
            continue
        if cuts_steps(options) and epoch < 2:
            check_steps_are_those_without_the_cap(plan, sizes, options, epoch)
        if draws(options):
            drawn = real + [i for i in left_out if i not in skipped]
            assert len(drawn) == options.get("num_samples", len(drawn))
            seen += np.bincount(drawn, minlength=count)
            if "exchanged" in said:
                assert has_floor(options) or options["remainder"] == "uneven", said
            elif epoch < EPOCHS and options.get("shuffle", True) and len(plan.shapes) < 2:
                check_laps(seen, skipped, options)
        else:
            assert sorted(real + left_out) == list(range(count))
            if "chunks" in options and not has_floor(options):
                assert "chunks are ignored" not in said or options["remainder"] == "error"
                if "chunks are ignored" not in said:
                    check_reads(passes, count, options["chunks"])
    assert len(lengths) == 1


def check_laps(seen, skipped, options):
    """A source goes through all of its samples before it repeats any."""
    source = np.zeros(len(seen))
    if "sources" in options:
        source = np.repeat(np.arange(len(options["sources"])), options["sources"])
    elif "weights" in options:
        source = options["weights"]
        assert not seen[source == 0].any()
    source = source * 1000 + options.get("groups", 0)
    seen, source = np.delete(seen, skipped), np.delete(source, skipped)
    assert all(np.ptp(seen[source == one]) <= 1 for one in set(source))


def check_reads(passes, count, chunks):
    counts = chunks.samples_per_chunk
    if isinstance(counts, int):
        counts = np.diff(np.arange(0, count, counts), append=count)
    real = [[batch for weight, batch in mine if weight] for mine in passes]
    assert reads(real, counts, chunks) < len(counts) + len(real) * max(chunks.loader_workers, 1)


def infos_of(sampler):
    """Of the pass that the sampler has just served."""
    return [info for _, info in infos_of_pass(cursor_of(sampler), "step", False)]


def check_restarts(case):
    """Each rank builds its own plan, and asks it something else before it loads the state."""
    state, trained, owed = None, [], None
    for number, restart in enumerate([{"changes": {}}, *case["restarts"]]):
        sizes, options = arguments(case, restart["changes"])
        try:
            samplers = job(sizes, options)
            for rank, sampler in enumerate(samplers):
                QUESTIONS[(rank + number) % len(QUESTIONS)](sampler)
                sampler.load_state_dict(state) if state else sampler.set_epoch(case["epoch"], 0)
        except PlanError as refusal:
            is_of_the_rest = "The rest of epoch" in str(refusal)
            unseen = [*(owed - collections.Counter(trained)).elements()] if is_of_the_rest else None
            assert is_deserved(refusal, sizes, options, unseen), refusal
            return
        passes = [list(zip(s.loss_weights(), s, strict=True)) for s in samplers]
        ends = np.flatnonzero([info.ends_step for info in infos_of(samplers[0])])
        turns, left_out = np.diff(ends, prepend=-1), samplers[0].left_out().tolist()
        real = check_steps(passes, turns, sizes, options)
        check_shapes(samplers[0].plan, passes, turns, sizes, options)
        everything = collections.Counter(trained + real + left_out)
        # Served and left out are everything, once. Only an untouched mixture may draw anew.
        if not draws(options):
            assert sorted(everything.elements()) == [*range(count_of(sizes))]
        elif trained:
            assert everything == owed
        owed = everything
        if number < len(case["restarts"]):
            total = len(turns)
            steps = int(case["restarts"][number]["after"] * total)
            states = [sampler.state_dict(sampler.start_step + steps) for sampler in samplers]
            assert all(other == states[0] for other in states)
            state = states[0]
            trained += real_samples([mine[: sum(turns[:steps])] for mine in passes])


if __name__ == "__main__":
    os.environ.setdefault("EVENBATCH_COMPILE", "always")
    logging.getLogger("evenbatch").addHandler(logging.NullHandler())
    failures = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        start = time.perf_counter()
        try:
            check_case(seed)
        except Exception as error:
            failures += 1
            where = error.__traceback__
            while where.tb_next:
                where = where.tb_next
            print(
                f"{seed}: {where.tb_frame.f_code.co_name}:{where.tb_lineno} {error!r:.200}",
                flush=True,
            )
        if time.perf_counter() - start > 5:
            print(f"{seed}: slow, {time.perf_counter() - start:.0f} s", flush=True)
    sys.exit(failures > 0)

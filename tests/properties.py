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
from oracle import count_of, in_bounds, reads, under_caps

from evenbatch import Plan, PlanError

EPOCHS = 5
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
            assert may_be_refused(sizes, options), refusal
            return
        check_epochs(plan, sizes, options, heard)
        check_restarts(case)


def may_be_refused(sizes, options):
    """Whether an option asks for something that need not exist."""
    wanted = np.ones(count_of(sizes), bool)
    if options.get("oversize") == "skip":
        wanted = np.array([under_caps(sizes, [i], options) for i in range(len(wanted))])
    elif "oversize" not in options and not all(
        under_caps(sizes, [i], options) for i in range(len(wanted))
    ):
        return True
    weights = np.asarray(options.get("weights", 1))
    if "sources" in options and "weights" in options:
        parts = np.split(wanted, np.cumsum(options["sources"])[:-1])
        if any(weight and not part.any() for weight, part in zip(weights, parts, strict=True)):
            return True
    elif not (wanted * weights).any():
        return True
    lanes = options["num_replicas"] * options["accumulation_steps"]
    apart = options.get("one_source_per_batch") and options["remainder"] == "uneven"
    floor = any(options.get("min_total", {}).values())
    too_few = options.get("global_batch_size", lanes) < lanes
    return floor or apart or too_few or options["remainder"] in ("drop", "error")


def draws(options):
    return any(options.get(name) is not None for name in ("num_samples", "weights", "sources"))


def check_steps(passes, sizes, options):
    """Hold each rank's pairs of weight and batch to the bounds, and return the real samples."""
    lengths, micro = [len(mine) for mine in passes], options["accumulation_steps"]
    assert max(lengths) - min(lengths) <= (options["remainder"] == "uneven")
    assert options["remainder"] == "uneven" or lengths[0] % micro == 0
    for weight, batch in itertools.chain(*passes):
        assert in_bounds(sizes, batch, options), batch
        assert len(batch) <= options.get("batch_size", len(batch))
        assert weight > 0 or options["remainder"] == "fill"
    if options.get("one_source_per_batch"):
        source = np.repeat(np.arange(len(options["sources"])), options["sources"])
        for first in range(0, max(lengths), micro):
            step = [i for mine in passes for _, batch in mine[first : first + micro] for i in batch]
            assert len(set(source[step])) == 1
    return real_samples(passes)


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
        passes = [
            list(zip(plan.loss_weights(epoch, rank), plan.batches(epoch, rank), strict=True))
            for rank in range(options["num_replicas"])
        ]
        real, left_out = check_steps(passes, sizes, options), plan.left_out(epoch).tolist()
        lengths.add(tuple(map(len, passes)))
        assert -(-len(passes[0]) // options["accumulation_steps"]) == plan.num_steps
        assert options["remainder"] == "drop" or left_out == skipped
        stats = plan.stats(epoch)
        assert stats.fillers == sum(not weight for weight, _ in itertools.chain(*passes))
        assert stats.lower_bound <= stats.steps == plan.num_steps
        said = " ".join(str(warning.message) for warning in heard)
        if draws(options):
            drawn = real + [i for i in left_out if i not in skipped]
            assert len(drawn) == options.get("num_samples", len(drawn))
            seen += np.bincount(drawn, minlength=count)
            if "exchanged" in said:
                assert "min_total" in options or options["remainder"] == "uneven", said
            elif epoch < EPOCHS and options.get("shuffle", True):
                check_laps(seen, skipped, options)
        else:
            assert sorted(real + left_out) == list(range(count))
            if "chunks" in options and "min_total" not in options:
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
    seen, source = np.delete(seen, skipped), np.delete(source, skipped)
    assert all(np.ptp(seen[source == one]) <= 1 for one in set(source))


def check_reads(passes, count, chunks):
    counts = chunks.samples_per_chunk
    if isinstance(counts, int):
        counts = np.diff(np.arange(0, count, counts), append=count)
    real = [[batch for weight, batch in mine if weight] for mine in passes]
    assert reads(real, counts, chunks) < len(counts) + len(real) * max(chunks.loader_workers, 1)


def check_restarts(case):
    """Each rank builds its own plan, and asks it something else before it loads the state."""
    state, trained, owed, finished = None, [], None, False
    for number, restart in enumerate([{"changes": {}}, *case["restarts"]]):
        sizes, options = arguments(case, restart["changes"])
        try:
            samplers = job(sizes, options)
            for rank, sampler in enumerate(samplers):
                QUESTIONS[(rank + number) % len(QUESTIONS)](sampler)
                sampler.load_state_dict(state) if state else sampler.set_epoch(case["epoch"], 0)
        except PlanError as refusal:
            assert may_be_refused(sizes, options), refusal
            assert "This release plans" not in str(refusal)
            return
        passes = [list(zip(s.loss_weights(), s, strict=True)) for s in samplers]
        real, left_out = check_steps(passes, sizes, options), samplers[0].left_out().tolist()
        everything = collections.Counter(trained + real + left_out)
        if trained and not finished:
            assert everything == owed
        owed = everything
        if number < len(case["restarts"]):
            micro = options["accumulation_steps"]
            total = -(-len(passes[0]) // micro)
            steps = int(case["restarts"][number]["after"] * total)
            states = [sampler.state_dict(sampler.start_step + steps) for sampler in samplers]
            assert all(other == states[0] for other in states)
            state, finished = states[0], total == 0
            trained += real_samples([mine[: steps * micro] for mine in passes])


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

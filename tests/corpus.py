"""The golden corpus: what a release served, and how to hold today's code against it.

A line of `golden/algorithm_N/*.jsonl` is a case (see `cases`), and under "recorded" what the
commit named there made of it. `scripts/record-golden` appends lines, and nothing changes them.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
from cases import arguments, digest, job

import evenbatch

GOLDEN = Path(__file__).parent / "golden"
EPOCHS = (0, 1, 6)
# Their last step can need a filler, which remainder="error" forbids. What was recorded is wrong.
REFUSED = {"2: random 40", "2: random 147"}
INTERPRETED_SAMPLES = 5000  # larger cases take too long without the compiler


def entries(algorithm="*", refused=False):
    files = sorted(GOLDEN.glob(f"algorithm_{algorithm}/*.jsonl"))
    every = [
        {**json.loads(line), "algorithm": int(file.parent.name.split("_")[1])}
        for file in files
        for line in file.read_text().splitlines()
    ]
    return [entry for entry in every if (entry["name"] in REFUSED) == refused]


def is_large(entry):
    spec = next(iter(entry["sizes"].values()))
    count = len(spec) if isinstance(spec, list) else spec["count"]
    return max(count, entry["options"].get("num_samples", 0)) > INTERPRETED_SAMPLES


def check(entry):
    """Assert that today's code serves what was recorded."""
    recorded = entry["recorded"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sizes, options = arguments(entry)
        plan = evenbatch.Plan(sizes, **{"algorithm": entry["algorithm"], **options})
        assert [plan.num_steps, plan.fingerprint] == recorded["plan"]
        if "shapes" in recorded:
            assert _shapes(plan, sizes) == recorded["shapes"]
        for epoch, expected in recorded["epochs"].items():
            assert _epoch(plan, int(epoch), options) == expected, f"epoch {epoch}"
        for restart, then in zip(entry.get("restarts", ()), recorded["restarts"], strict=False):
            # The state alone names the algorithm.
            samplers = job(*arguments(entry, restart["changes"]), then["state"])
            left = _passes(samplers)
            assert _samples(left) == then["unseen"] or then["unseen"] is None
            assert _batches(left) == then["batches"] or then["batches"] is None
            if then["next epoch"]:
                assert _next_epoch(samplers) == then["next epoch"]


def _epoch(plan, epoch, options):
    ranks = range(options.get("num_replicas", 1))
    batches = [batch for rank in ranks for batch in [*plan.batches(epoch, rank), [rank]]]
    fillers = [np.flatnonzero(plan.loss_weights(epoch, rank) == 0) for rank in ranks]
    return digest([*batches, *fillers, plan.left_out(epoch)])


def _shapes(plan, sizes):
    """All of the plan's shapes, and that of its first batch, as JSON has them."""
    batch = next(plan.batches())
    first = {n: own[batch] for n, own in sizes.items()} if isinstance(sizes, dict) else sizes[batch]
    return json.loads(json.dumps([plan.shapes, plan.shape_of(first)]))


def _passes(samplers):
    """Each rank's batches that are left, with whether each is real."""
    return [list(zip(s.loss_weights() > 0, s, strict=True)) for s in samplers]


def _batches(passes):
    return digest([real, *batch] for mine in passes for real, batch in [*mine, (0, [])])


def _real(passes):
    return sorted(index for mine in passes for real, batch in mine if real for index in batch)


def _samples(passes):
    return digest([_real(passes)])


def _next_epoch(samplers):
    for sampler in samplers:
        sampler.set_epoch(sampler.epoch + 1)
    return _batches(_passes(samplers))


def _unless_refused(work):
    try:
        return work()
    except (evenbatch.PlanError, IndexError):
        return None


def _recorded(case):
    """What the evenbatch on the path makes of `case`. What it fails at is not recorded."""
    sizes, options = arguments(case)
    plan = evenbatch.Plan(sizes, **options)
    epochs = {e: _unless_refused(lambda e=e: _epoch(plan, e, options)) for e in _epochs(case)}
    restarts = []
    _unless_refused(lambda: restarts.extend(_restarts(case)))
    return {
        "plan": [plan.num_steps, plan.fingerprint],
        "epochs": {epoch: found for epoch, found in epochs.items() if found},
        "restarts": restarts,
    } | ({"shapes": _shapes(plan, sizes)} if "shapes" in options else {})


def _epochs(case):
    return case.get("epochs", EPOCHS)


def _step_ends(sizes, options, state, epoch):
    """How many of rank 0's batches that are left make one step, two steps, and so on."""
    from torch.utils.data import DataLoader  # only recording needs torch

    sampler = job(sizes, options, state)[0]
    sampler.set_epoch(epoch)
    data = range(sampler.state_dict()["samples"])
    loader = evenbatch.WeightedLoader(DataLoader(data, batch_sampler=sampler))
    return [number for number, (_, info) in enumerate(loader, 1) if info.ends_step]


def _restarts(case):
    if not case.get("restarts"):
        return
    sizes, options = arguments(case)
    samplers = job(sizes, options)
    for sampler in samplers:
        sampler.set_epoch(case["epoch"])
    left, keeps_all, state = _passes(samplers), True, None
    for restart in case["restarts"]:
        ends = _step_ends(sizes, options, state, case["epoch"])
        steps = int(restart["after"] * len(ends))
        state = samplers[0].state_dict(samplers[0].start_step + steps)
        unseen = [mine[[0, *ends][steps] :] for mine in left]
        before, options = options, arguments(case, restart["changes"])[1]
        samplers = job(sizes, options, state)
        left = _passes(samplers)
        keeps_all &= not any(
            given.get("remainder") == "drop" or given.get("oversize") == "skip"
            for given in (before, options)
        )
        # An untouched epoch may draw other samples under other options.
        keeps_all &= bool(state["legs"][0]["steps"])
        # Where the release lost samples, the unseen ones are pinned and its batches are not.
        lost = keeps_all and _real(left) != _real(unseen)
        yield {
            "state": state,
            "unseen": _samples(unseen) if keeps_all else None,
            "batches": None if lost else _batches(left),
            "next epoch": _unless_refused(lambda: _next_epoch(job(sizes, options, state))),  # noqa: B023
        }
        if lost:
            return


def append(file, commit, lines):
    """Record the cases that `file` lacks."""
    known = {entry["name"] for entry in entries()} | REFUSED
    warnings.simplefilter("ignore")
    for case in map(json.loads, lines):
        if case["name"] in known:
            print(f"{case['name']}: already recorded", file=sys.stderr)
        elif recorded := _unless_refused(lambda case=case: _recorded(case)):
            with file.open("a") as out:
                entry = {**case, "commit": commit, "recorded": recorded}
                print(json.dumps(entry, separators=(",", ":")), file=out)
        else:
            print(f"{case['name']}: refused, so not recorded", file=sys.stderr)


if __name__ == "__main__":
    append(Path(sys.argv[1]), sys.argv[2], sys.stdin)

"""Random combinations of all options, on odd distributions. A new option is added here."""

import random

from cases import column

KINDS = ("equal", "uniform", "distinct", "bimodal", "heavy", "zeros")
COUNTS = (1, 2, 3, 5, 8, 12, 19, 30, 60, 60, 120, 120, 300, 700)
PADDED_PER = 1_000_000  # seeds from here on give cases with that option


def random_case(seed, counts=COUNTS):
    """A case for `cases.arguments`, with the changes of options at each of a few restarts."""
    if seed >= PADDED_PER:
        return _padded_per_case(seed, counts)
    pick = random.Random(seed)
    count = pick.choice(counts)
    names = ["size"] if pick.random() < 0.7 else ["a", "b"]
    sizes = {name: _spec(pick, count) for name in names}
    options = {"seed": pick.randrange(100), **_ranks(pick)}
    options["remainder"] = pick.choice(["fill", "fill", "fill", "drop", "drop", "uneven", "error"])
    if pick.random() < 0.4:
        options["padded"] = True
        if pick.random() < 0.3:
            options["pad_to_multiple_of"] = pick.choice([2, 8])
        if pick.random() < 0.25:
            options["extra_padding"] = pick.choice([0, 0.02, 0.2])
    mode = pick.random()
    options |= _cap(pick, sizes) if mode < 0.65 else _count(pick, options)
    cuts_steps = mode < 0.2
    if cuts_steps:
        options |= _steps_under_the_cap(pick, options)
        options.pop("min_total", None)
    if pick.random() < 0.12:
        options["min_samples"] = pick.choice([2, 2, 3])
    if pick.random() < 0.3 or (len(names) > 1 and "max_total" not in options):
        functions = ["square", "root"] if len(names) == 1 else ["a", "b", "a squared"]
        options["cost"] = pick.choice([*functions, {**_spec(pick, count), "per": 3}])
    if pick.random() < 0.15:
        options["groups"] = {**_spec(pick, count), "top": pick.choice([2, 3, 5]), "least": 0}
    elif pick.random() < 0.3 and not cuts_steps:
        each = pick.choice([1, 3, 10, 40, 200, _parts(pick, count, 6)])
        options["chunks"] = [each, pick.choice([1, 1, 2, 3]), pick.choice([0, 0, 1, 2, 3])]
        if options.get("padded") and not options.keys() & {"max_total", "window"}:
            options["chunks"].append(pick.random() < 0.7)
    if pick.random() < 0.2:
        options |= _draws(pick, count)
    if pick.random() < 0.05:
        options["shuffle"] = False
    if pick.random() < 0.3:
        options |= _shapes_or_rows(pick, options, names)
    restarts = [_restart(pick, options) for _ in range(pick.randrange(1, 4))]
    return {"sizes": sizes, "options": options, "epoch": pick.randrange(9), "restarts": restarts}


def _padded_per_case(seed, counts):
    pick = random.Random(seed)
    count, names = pick.choice(counts), ["b"] if pick.random() < 0.7 else ["b", "c"]
    sizes = {name: _spec(pick, count) for name in names}
    sizes["a"] = {
        **_spec(pick, count),
        "top": pick.choice([2, 10, 60]),
        "least": pick.choice([0, 1]),
    }
    entries = column(sizes["a"])
    options = {"seed": pick.randrange(100), "padded_per": "a", **_ranks(pick)}
    options["remainder"] = pick.choice(["fill", "fill", "fill", "drop", "drop", "uneven", "error"])
    mode = pick.choice(["cap", "cap", "count", "count under a cap", "filled steps"])
    if mode != "count":
        capped = pick.choice([["a"], names, names[:1], ["a", *names]])
        room = pick.choice([0.7, 1, 1.2, 2, 3.5, 8, 30])
        options["max_total"] = {
            name: int((entries * (1 if name == "a" else column(sizes[name]))).max() * room) + 1
            for name in {*capped, *["a"] * (mode == "filled steps")}
        }
        if room < 1.2:
            options["oversize"] = pick.choice(["alone", "skip"])
        if pick.random() < 0.2:
            options["max_samples"] = pick.choice([1, 2, 5, 12])
    if mode in ("count under a cap", "filled steps"):
        options |= {
            "accumulation_steps": 1,
            "remainder": options["remainder"].replace("uneven", "fill"),
        }
        if pick.random() < 0.5:
            options["batch_overhead"] = pick.choice([0, 0.3, 5])
    if mode == "filled steps":
        options["window"] = 1
        if pick.random() < 0.3:
            options["min_total"] = {"a": int(options["max_total"]["a"] * pick.choice([0.1, 0.5]))}
    elif mode != "cap":
        lanes = options["num_replicas"] * options["accumulation_steps"]
        options["global_batch_size"] = pick.choice([1, 2, 3, 8]) * lanes + pick.randrange(3)
        options |= {"window": pick.choice([2, 64])} if pick.random() < 0.3 else {}
    for option, values in {"pad_to_multiple_of": [2, 8], "min_samples": [2]}.items():
        options |= {option: pick.choice(values)} if pick.random() < 0.12 else {}
    if pick.random() < 0.3 or (
        len(names) > 1 and not set(names) & set(options.get("max_total", ()))
    ):
        options["cost"] = pick.choice(["b", {**_spec(pick, count), "per": 3}])
    if pick.random() < 0.15:
        options["groups"] = {**_spec(pick, count), "top": pick.choice([2, 3, 5]), "least": 0}
    if pick.random() < 0.2:
        options |= _draws(pick, count)
    restarts = [_restart(pick, options) for _ in range(pick.randrange(1, 4))]
    return {"sizes": sizes, "options": options, "epoch": pick.randrange(9), "restarts": restarts}


def _spec(pick, count):
    top = pick.choice([4, 10, 60, 400, 5000])
    least = pick.choice([0, 0, 0, top // 2])
    kind, seed = pick.choice(KINDS), pick.randrange(1000)
    return {"kind": kind, "count": count, "top": top, "least": least, "seed": seed}


def _ranks(pick):
    return {
        "num_replicas": pick.choice([1, 1, 2, 2, 2, 2, 3, 3, 4, 7]),
        "accumulation_steps": pick.choice([1, 1, 1, 2, 3]),
    }


def _cap(pick, sizes):
    capped = list(sizes)[: pick.choice([1, 2])]
    room = pick.choice([0.7, 1, 1.2, 2, 3.5, 8, 30])
    caps = {name: int(column(sizes[name]).max() * room) + pick.choice([1, 8]) for name in capped}
    options = {"max_total": caps}
    if room < 1.2:
        options["oversize"] = pick.choice(["alone", "skip", "skip"])
    if pick.random() < 0.35:
        name = pick.choice(list(sizes))
        top = caps.get(name, int(column(sizes[name]).max()))
        options["min_total"] = {name: int(top * pick.choice([0.2, 0.5, 0.8, 0.95, 1]))}
    if pick.random() < 0.2:
        options["max_samples"] = pick.choice([1, 2, 5, 12])
    return options


def _count(pick, options):
    lanes = options["num_replicas"] * options["accumulation_steps"]
    each = pick.choice([1, 2, 3, 8])
    count = {"batch_size": each}
    if pick.random() < 0.5:
        count = {"global_batch_size": each * lanes + pick.randrange(3)}
    return count | ({"window": pick.choice([1, 2, 5, 64])} if pick.random() < 0.4 else {})


def _shapes_or_rows(pick, options, names):
    """Nothing, where those would be refused."""
    if options.get("oversize") == "alone":
        return {}
    if not options.get("padded"):
        counted = "batch_size" in options or "global_batch_size" in options
        rows = (
            not counted and not options.keys() & {"chunks", "max_samples"} and pick.random() < 0.6
        )
        shapes = "max_total" in options and pick.random() < 0.5
        return ({"rows": pick.choice([2, 5])} if rows else {}) | ({"shapes": 1} if shapes else {})
    conflicts = {"chunks", "window", "min_total", "extra_padding"} & options.keys()
    both = "max_total" in options and "global_batch_size" in options
    if (
        conflicts
        or both
        or options["remainder"] == "uneven"
        or len(options.get("max_total", names)) > 1
    ):
        return {}
    return {"shapes": pick.choice([1, 2, 3, 8])}


def _steps_under_the_cap(pick, options):
    single = {**options, "accumulation_steps": 1}
    count = _count(pick, single)
    each = count.pop("batch_size", 0) * options["num_replicas"]
    remainder = options["remainder"].replace("uneven", "fill")
    return {"global_batch_size": each, **count, "accumulation_steps": 1, "remainder": remainder}


def _parts(pick, count, most):
    cuts = sorted(pick.randint(0, count) for _ in range(pick.randrange(most)))
    return [stop - start for start, stop in zip([0, *cuts], [*cuts, count], strict=True)]


def _draws(pick, count):
    options = {"num_samples": max(int(count * pick.choice([0.1, 0.4, 0.75, 1, 2.3])), 1)}
    kind = pick.choice(["short", "each", "sources", "apart"])
    if kind == "each":
        options["weights"] = _spec(pick, count)
    elif kind != "short":
        options["sources"] = _parts(pick, count, 4)
        if pick.random() < 0.7:
            options["weights"] = [pick.randrange(1, 6) * bool(n) for n in options["sources"]]
        options["one_source_per_batch"] = kind == "apart"
    if kind != "short" and ("weights" in options or kind == "apart") and pick.random() < 0.3:
        del options["num_samples"]
    return options


def _restart(pick, options):
    """The share of the steps left that is trained first, and the options that then change."""
    changes = pick.choice(
        [
            {},
            _ranks(pick),
            _ranks(pick),
            _ranks(pick),
            {
                "num_replicas": options["accumulation_steps"],
                "accumulation_steps": options["num_replicas"],
            },
        ]
    )
    if "max_total" in options and options.keys() & {"global_batch_size", "window"}:
        changes["accumulation_steps"] = 1
    if pick.random() < 0.25:
        if "max_total" in options:
            factor = pick.choice([0.6, 1.5])
            caps = options["max_total"].items()
            changes["max_total"] = {name: int(cap * factor) + 1 for name, cap in caps}
        else:
            mode = "batch_size" if "batch_size" in options else "global_batch_size"
            changes[mode] = 2 * options[mode]
    if pick.random() < 0.1:
        changes["remainder"] = pick.choice(["fill", "drop"])
    if "chunks" in options and pick.random() < 0.2:
        changes["chunks"] = [*options["chunks"][:2], pick.randrange(4), *options["chunks"][3:]]
    return {"after": pick.choice([0, 0.2, 0.3, 0.5, 0.5, 0.8, 1]), "changes": changes}

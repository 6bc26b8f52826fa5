"""Cases as JSON data: a description of some sizes, and options for them.

The golden corpus stores such cases, so what `column` and `arguments` make of one never changes.
"""

import hashlib
import json
import warnings
from pathlib import Path

import numpy as np

import evenbatch

COSTS = {
    "square": lambda n: n**2,
    "root": lambda n: np.sqrt(n),
    "cube": lambda n: n**3,
    "fourth": lambda n: n**4,
    "shifted": lambda n: n << 1,
    "a squared": lambda sizes: sizes["a"] ** 2,
    "saved": Path(__file__).parent / "golden" / "cost_v1.json",
}
LEARNT = {"batch": 0.01, "samples": 2e-4, "tokens": 3e-5, "tokens^2": 1e-6}


def noise(count, seed):
    """Numbers below 2**32 from integer arithmetic alone, and so the same on every machine."""
    x = np.arange(count, dtype=np.uint64) + np.uint64(seed * 1_000_003 + 1)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        x *= np.uint64(factor)
        x ^= x >> np.uint64(29)
    return (x >> np.uint64(32)).astype(np.int64)


def column(spec):
    """A list as it is, or `count` numbers from `least` to about `top` with some distribution."""
    if isinstance(spec, list):
        return np.array(spec, np.int64)
    count, top, least = spec["count"], spec["top"], spec.get("least", 0)
    random = noise(count, spec.get("seed", 0))
    share = random % 1024
    shapes = {
        "equal": lambda: np.full(count, top, np.int64),
        "uniform": lambda: 1 + random % top,
        "distinct": lambda: 1 + np.argsort(random, kind="stable") * max(top // count, 1),
        "bimodal": lambda: np.where(share < 700, 1 + top // 10, top) - random // 1024 % 2,
        "heavy": lambda: 1 + top * 8 // (8 + share) + random // 1024 % (1 + top // 16),
        "zeros": lambda: (share > 400) * (1 + random % top),
    }
    return least + shapes[spec["kind"]]().astype(np.int64)


def arguments(case, changes=None):
    """The sizes and the keyword arguments of a case's `Plan`. A change to None removes one."""
    options = {**case["options"], **(changes or {})}
    options = {name: value for name, value in options.items() if value is not None}
    sizes = {name: column(spec) for name, spec in case["sizes"].items()}
    if "chunks" in options:
        options["chunks"] = evenbatch.Chunks(*options["chunks"])
    for name in ("cost", "weights"):
        if isinstance(options.get(name), dict):
            options[name] = column(options[name]) / options[name].get("per", 1)
    if "groups" in options:
        options["groups"] = column(options["groups"])
    if isinstance(cost := options.get("cost"), str):
        options["cost"] = COSTS.get(cost, cost)
        if cost == "learnt":  # not in COSTS, since older releases read this file too
            options["cost"] = evenbatch.LearntCost(("tokens",), LEARNT)
    return sizes.get("size", sizes), options


def job(sizes, options, state=None):
    """A sampler for each rank, each with a plan of its own."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samplers = [
            evenbatch.DistributedBatchSampler(sizes, rank=rank, **{"num_replicas": 1, **options})
            for rank in range(options.get("num_replicas", 1))
        ]
        for sampler in samplers if state else ():
            sampler.load_state_dict(json.loads(json.dumps(state)))
    return samplers


def digest(arrays):
    found = hashlib.sha256()
    for array in arrays:
        found.update(b"%d/" % len(array) + np.asarray(array, "<i8").tobytes())
    return found.hexdigest()[:16]

"""The one shape of batches whose sizes add up: a total of each size, and a number of samples.

A batch of graphs is padded with more graphs. jraph needs at least one, and MACE a node for each. So
a batch must leave one slot free, and one node for every free slot.
"""

import math
from typing import NamedTuple

import numpy as np

from ...support import PlanError
from ..base import Ints, pinned
from ._options import Options, bound_words

NODES = ("atoms", "nodes")
WITHIN_ANOTHER = "labels"  # counts some of the tokens, and takes no room of its own


class Budget(NamedTuple):
    """What every batch is padded to.

    Attributes:
        totals: of each size.
        slots: the number of samples.
        nodes: the name of the size that needs spare entries, if there is one.
    """

    totals: dict[str, int]
    slots: int
    nodes: str | None

    @property
    def most_samples(self) -> int:
        """The real samples that fit. With nodes, one slot is kept for a padding graph."""
        return self.slots if self.nodes is None else self.slots - 1


def budget_for(names: tuple[str, ...], sizes: Ints, counts: Ints, options: Options) -> Budget:
    """Return a budget of the user's caps, and of the data's own ratios for all else.

    Args:
        sizes, counts: each class's sizes, and its samples in an epoch.
    """
    caps = dict(options.max_total or {})
    # Unlike a sum, a running sum adds floats in the same order on every machine.
    totals = np.cumsum(sizes * counts.astype(np.float64), axis=1)[:, -1]
    means = dict(zip(names, (totals / np.cumsum(counts)[-1]).tolist(), strict=True))
    largest = dict(zip(names, sizes[:, counts > 0].max(axis=1).tolist(), strict=True))
    nodes = next((name for name in NODES if name in names), None)
    count_cap = options.max_samples and options.max_samples // (options.rows or 1)
    # The samples in a typical batch, and from that the most that a batch may have.
    typical = min(cap / means[name] if means[name] else math.inf for name, cap in caps.items())
    typical = min(typical, count_cap or math.inf, int(np.ceil(counts).sum()))
    most = count_cap or max(math.ceil(typical * pinned.SLOT_GROWTH) + 1, options.least_samples)
    if nodes in caps and not count_cap:  # a few slots fewer are better than a refusal
        room = caps[nodes] - max(largest[nodes], 2)
        most = room if pinned.FEWEST_SLOTS * most <= room < most else most
    slots = most if nodes is None else most + 1
    spare = max(slots - typical, 1)
    if nodes in caps and means[nodes]:
        typical = min(typical, (caps[nodes] - spare) / means[nodes])
    for name in names:  # a size without a cap gets the total of a typical batch
        if name not in caps and name != WITHIN_ANOTHER:
            derived, least = typical * means[name], max(largest[name], 1)
            if name == nodes:
                derived, least = derived + spare, least + slots - 1
            caps[name] = max(math.ceil(derived), least)
    if nodes and (needed := max(largest[nodes], 2) + slots - 1) > caps[nodes]:
        fix = f"Raise it to {needed}" + ("" if count_cap else f" and pass max_samples={most}")
        raise PlanError(
            f"{bound_words('max_total', nodes, caps[nodes])} leaves no room for padding: beside "
            f"the largest sample, of {largest[nodes]}, each of the shape's {slots - 1} other "
            f"graphs needs one. {fix}, or give a lower max_samples."
        )
    return Budget(dict(sorted(caps.items())), slots, nodes)

"""Ways to break a run on purpose. Each is called in every rank.

Those that have a promise's name break that promise in the plain loop. The rest work in any trainer.
"""

import os
import sys
import warnings

import numpy as np
import torch


def _alter_pairs(change):
    """`change` gets each batch and its info, and yields the pairs that the loop gets instead."""
    from evenbatch import WeightedLoader

    stock = WeightedLoader.__iter__
    WeightedLoader.__iter__ = lambda self: (new for pair in stock(self) for new in change(*pair))


def cap():
    """The sampler takes a cap that is a quarter too high."""
    from evenbatch import DistributedBatchSampler

    stock = DistributedBatchSampler.__init__

    def generous(self, *arguments, max_total, **options):
        stock(self, *arguments, max_total={n: c * 5 // 4 for n, c in max_total.items()}, **options)

    DistributedBatchSampler.__init__ = generous


def once():
    """One batch is served again."""

    def twice(batch, info):
        yield batch, info
        if info.step == 1:
            yield batch, info

    _alter_pairs(twice)


def gradient():
    """A loss that is a mean over labels is weighted by samples."""

    def by_samples(batch, info):
        info.weights["labels"] = info.weight
        yield batch, info

    _alter_pairs(by_samples)


def figures():
    """Outputs come back in another order."""
    from evenbatch import Predictions

    stock = Predictions.gather
    Predictions.gather = lambda self: stock(self)[::-1]


def restart():
    """The stored position is ignored."""
    from evenbatch import WeightedLoader

    WeightedLoader.load_state_dict = lambda self, state: None


def quiet():
    """A check gives a false alarm."""
    from evenbatch import sampler

    exec("warnings.warn('The sizes may be stale.')", vars(sampler) | {"warnings": warnings})


def equal_weights():
    """The planned weights are all 1, and each rank takes its own counts for those of the others."""
    from evenbatch import serving
    from evenbatch.serving._cursor import Cursor

    planned, counted = Cursor.loss_weights, serving.shares_of_step
    Cursor.loss_weights = lambda *arguments, **options: np.sign(planned(*arguments, **options))

    def shares_of_step(counts, device, sum_over_ranks):
        return counted(counts, device, lambda own: own * int(os.environ["WORLD_SIZE"]))

    serving.shares_of_step = shares_of_step  # before an integration imports it


def optimiser_state():
    """The optimiser's state is not restored."""
    torch.optim.Optimizer.load_state_dict = lambda self, state: None


def shutdown():
    """The last rank has trained well, and fails only while Python takes its modules apart."""

    class Failing:
        def __del__(self, is_finalizing=sys.is_finalizing, end=os._exit):
            if is_finalizing():
                end(7)

    if os.environ["RANK"] == "1":
        sys.failing = Failing()

"""The steps that a restart has left, with the same samples, split for other ranks."""

import numpy as np

from ..base import RUN_SAMPLES, Batches, Ints, arange, join, spans
from ..inputs import Problem
from ._counted import arranged
from ._cut import cheapest_batch
from ._listed import ListedEpoch


class _KeptEpoch(ListedEpoch):
    """The rest of an epoch. Samples that it lacks were trained on, and are not left out."""

    def left_out(self) -> Ints:
        return self._problem.skipped()

    def scheduled(self) -> Ints:
        classes = self._problem.samples.classes_of(self._batches.members)
        return np.bincount(classes, minlength=len(self._problem.counts))


class KeptSchedule:
    """One epoch whose steps have the given samples. `steps` lists those, step by step."""

    def __init__(self, problem: Problem, steps: Batches, key: int) -> None:
        blocks = []
        for first, stop in spans(steps.offsets, RUN_SAMPLES):
            some = steps.take(numbers := arange(first, stop))
            each_alone = arange(len(numbers))
            blocks.append(
                arranged(problem, some.members, numbers, some.counts, each_alone, False, key)
            )
        batches = join(blocks)
        self.steps, self.missing = len(steps.counts), int(np.count_nonzero(batches.counts == 0))
        self._problem, self._epoch = problem, _KeptEpoch(problem, batches)

    def epoch(self, number: int) -> ListedEpoch:
        return self._epoch

    def filler(self, epoch: int, step: int) -> Ints:
        return cheapest_batch(self._problem, self._epoch.batches(step, step + 1, None))

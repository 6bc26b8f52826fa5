"""Keep GraphNeT's collate function, which drops events of one pulse, from emptying a batch."""

import warnings

import numpy as np

from ...planning import Ints

LEAST_PULSES = 2


def with_an_event_in_each(batches: list[list[int]], kept: Ints, workers: int) -> list[list[int]]:
    """Let each batch with no event that is `kept` trade with the nearest one that has several.

    Batches of the same loader worker come first, since that has the same files in memory. Later
    ones come before earlier ones, so that a run that stopped short of this batch loses nothing.
    """
    counts = np.array([np.count_nonzero(kept[batch]) for batch in batches])
    repeated = 0
    for empty in np.flatnonzero(counts == 0).tolist():
        distance = np.flatnonzero(counts > 1) - empty
        if not len(distance):
            batches[empty] = [*batches[empty], int(kept.argmax())]
            repeated += 1
            continue
        nearest = np.lexsort((abs(distance), distance % workers > 0, distance < 0))[0]
        donor = empty + distance[nearest]
        places = [at for at, event in enumerate(batches[donor]) if kept[event]]
        places = places[: min(counts[donor] // 2, len(batches[empty]))]
        for here, there in enumerate(places):
            batches[empty][here], batches[donor][there] = (
                batches[donor][there],
                batches[empty][here],
            )
        counts[empty], counts[donor] = len(places), counts[donor] - len(places)
    if repeated:
        warnings.warn(
            f"{repeated:,} batches hold only events of fewer than {LEAST_PULSES} pulses, so each "
            "also repeats another event. Leave such events out of the dataset's selection.",
            stacklevel=2,
        )
    return batches

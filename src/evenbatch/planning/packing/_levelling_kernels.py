"""Sharing out items, which come costliest first, among batches that have caps.

An item whose `owner` is -1 is still free. `room` has what is left under each cap of each batch.
"""

from ..base import Ints, helper, kernel
from ._heap_kernels import PART, add_to_root, fill_heap, remove_root


@helper
def take(item: int, batch: int, load: Ints, room: Ints, owner: Ints) -> bool:
    """Put an item into a batch if it has room, and return whether it had."""
    dims, has_room = len(load) // len(owner), True
    for d in range(dims):
        has_room &= load[item * dims + d] <= room[batch * dims + d]
    if has_room:
        owner[item] = batch
        for d in range(dims):
            room[batch * dims + d] -= load[item * dims + d]
    return has_room


@kernel
def fill_to(
    excess: Ints, load: Ints, room: Ints, owner: Ints, first: int, stop: int, most: int
) -> None:
    """Fill each of these batches in turn with the costliest items, up to an excess of `most`."""
    for batch in range(first, stop):
        left = most
        for item in range(len(excess)):
            if owner[item] < 0 and excess[item] <= left and take(item, batch, load, room, owner):
                left -= excess[item]


@kernel
def level(
    excess: Ints, load: Ints, room: Ints, owner: Ints, first: int, stop: int, heap: Ints
) -> None:
    """Give each item to that one of these batches which has the least excess.

    A batch that lacks room for an item gets no more, unless it is the last.
    """
    size = stop - first
    fill_heap(heap, first, stop)
    for item in range(len(excess)):
        while owner[item] < 0:
            if take(item, heap[PART], load, room, owner):
                add_to_root(heap, size, excess[item])
            elif size == 1:
                break
            else:
                size = remove_root(heap, size)

"""A heap of parts, with the least load at its root, and of equal loads the least count.

An entry holds its own load and count, which is quicker than looking them up by the part.
"""

from ..base import NOT_NEGATIVE, Ints, helper

LOAD, COUNT, PART, ENTRY = 0, 1, 2, 3  # the places in an entry, and its length


@helper
def fill_heap(heap: Ints, first: int, stop: int) -> None:
    """Put the parts from `first` to `stop` into the heap, all empty."""
    for part in range(first, stop):
        at = ENTRY * (part - first)
        heap[at + LOAD], heap[at + COUNT], heap[at + PART] = 0, 0, part


@helper
def add_to_root(heap: Ints, size: int, load: int) -> None:
    """Give the lightest of the `size` parts one more item."""
    sink(heap, size, heap[LOAD] + load, heap[COUNT] + 1, heap[PART])


@helper
def remove_root(heap: Ints, size: int) -> int:
    """Take the lightest part out, and return the new size."""
    last = ENTRY * (size - 1)
    sink(heap, size - 1, heap[last + LOAD], heap[last + COUNT], heap[last + PART])
    return size - 1


@helper
def sink(heap: Ints, size: int, load: int, count: int, part: int) -> None:
    """Put this entry in place of the root, and restore the order."""
    at, end = 0, ENTRY * size
    while 2 * at + ENTRY < end:
        left = (2 * at + ENTRY) & NOT_NEGATIVE
        goes_right = False
        if left + ENTRY < end:
            right = (left + ENTRY) & NOT_NEGATIVE
            # Between whole numbers, adding 1 breaks a tie of loads, and takes no branch.
            has_fewer = heap[right + COUNT] < heap[left + COUNT]
            goes_right = heap[right + LOAD] < heap[left + LOAD] + has_fewer
        child = (left + ENTRY * goes_right) & NOT_NEGATIVE
        if load < heap[child + LOAD] + (count <= heap[child + COUNT]):
            break
        for place in range(ENTRY):
            heap[at + place] = heap[child + place]
        at = child
    heap[at + LOAD], heap[at + COUNT], heap[at + PART] = load, count, part

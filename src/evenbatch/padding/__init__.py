"""Pad a batch to one of a plan's `shapes`, and say which entries are real.

Users call these in a collate function or a loop, so that a compiled model sees only a few shapes.
"""

from ._arrays import IGNORED as IGNORED
from ._arrays import pad_arrays, pad_sequences
from ._graphs import pad_graphs

__all__ = ["pad_arrays", "pad_graphs", "pad_sequences"]

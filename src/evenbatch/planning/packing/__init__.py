"""Ways to put some items into batches within `Bounds`, or to split them evenly.

Schedules call them, and they know nothing of epochs. An *item* is one sample, named by its class.
An `owner` array gives each item's batch. The compiled loops of each module are in the `_kernels`
file beside it.
"""

from . import _splitting as splitting
from ._carrying import fullness_of, levelled_buffer, packed_buffer
from ._cutting import Cut, Cutter
from ._packer import Packer, Packing
from ._padded import blended
from ._stirring import stirred_long
from ._summed import scales_of
from ._tiling import Tiling, tiling_of
from ._whole_steps import Fitting, dropped, fitted, packer_for, stirred

__all__ = [
    "Cut",
    "Cutter",
    "Fitting",
    "Packer",
    "Packing",
    "Tiling",
    "blended",
    "dropped",
    "fitted",
    "fullness_of",
    "levelled_buffer",
    "packed_buffer",
    "packer_for",
    "scales_of",
    "splitting",
    "stirred",
    "stirred_long",
    "tiling_of",
]

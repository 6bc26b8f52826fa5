"""One module or folder for each framework or trainer, whose internals appear nowhere else.

The private modules are what several of them share. `_patching` wraps another library's functions.
The four trainers of interatomic potentials (MACE, NequIP, metatrain and fairchem) take their caps
from `_limits`, and their loss weights and steps from `_potentials`.
"""

from ..support import imported_late

# Each needs its own framework, so it is imported at its first use.
__getattr__ = imported_late(
    __name__,
    modules="accelerate fairchem graphnet lhotse lightning mace metatrain nequip transformers trl",
)

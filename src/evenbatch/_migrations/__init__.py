"""All that reads what an earlier release stored, and nothing else.

`_moved_modules` lets `pickle` find classes that have moved since. `_attributes` gives an unpickled
object the attributes that its class has gained.
"""

from ._attributes import with_added_attributes
from ._moved_modules import finder_of_old_names

__all__ = ["finder_of_old_names", "with_added_attributes"]

"""Lightning. Return a `WeightedLoader` from `train_dataloader`: nothing else is needed to train.

`_host` is all that a loader does under Lightning's `Trainer`. Start there. It calls on:

- `_counters`, to read and correct the private counts of Lightning's loops;
- `_whole_steps`, to let steps differ in their number of batches, and `_step_logs`, to log one
  figure for such a step;
- `_strategies`, for the backward pass under DDP and DeepSpeed;
- `_interruptions`, `_pacing` and `_plain_loaders` at a resume: to go on with an interrupted epoch,
  to keep schedulers in their place, and to check a loader that keeps no position.

`_elastic` and `_watching` are the two public callbacks.
"""

from typing import TYPE_CHECKING

from ...support import imported_late

if TYPE_CHECKING:
    from ._elastic import ElasticResume
    from ._watching import Watching

__all__ = ["ElasticResume", "Watching"]

# The callbacks import Lightning under both of its names, which finding the host must not do.
__getattr__ = imported_late(__name__, ElasticResume="_elastic", Watching="_watching")

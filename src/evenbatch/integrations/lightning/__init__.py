"""Lightning. Return a `WeightedLoader` from `train_dataloader`: nothing else is needed to train.

`_host` is all that a loader does under Lightning's `Trainer`. It reads Lightning's private counters
through `_counters`, `_whole_steps` lets steps differ in their number of batches, and `_strategies`
knows where DeepSpeed differs from DDP. `_step_logs` logs one figure for such a step, and `_pacing`
keeps schedulers at the run's share after a restart. `_interruptions` lets an interrupted epoch go
on, and `_plain_loaders` checks the resume of a loader that keeps no position.
"""

from typing import TYPE_CHECKING

from ...support import imported_late

if TYPE_CHECKING:
    from ._elastic import ElasticResume
    from ._watching import Watching

__all__ = ["ElasticResume", "Watching"]

# The callbacks import Lightning under both of its names, which finding the host must not do.
__getattr__ = imported_late(__name__, ElasticResume="_elastic", Watching="_watching")

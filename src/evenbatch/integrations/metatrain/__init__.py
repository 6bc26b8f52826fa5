"""metatrain, with drop-ins for its batch samplers.

`python -m evenbatch.integrations.metatrain train options.yaml` is `mtt train options.yaml` with
them. `_loaders` builds the trainers' loaders, on the sizes that `_architectures` chooses.
`_training` steps into their loops, and `_loss` weights their losses.
"""

from ...planning import LearntCost
from ...support import need
from .._limits import Limits
from ._samplers import MaxAtomBatchSampler, MaxAtomDistributedBatchSampler

__all__ = ["MaxAtomBatchSampler", "MaxAtomDistributedBatchSampler", "install"]


def install(
    *,
    edges: bool = False,
    max_atoms: int | None = None,
    max_edges: int | None = None,
    memory_limit: int | str | None = None,
    keep_batch_size: bool = False,
    watch: bool = False,
    cost: LearntCost | str | None = None,
    new_plan: bool = False,
) -> None:
    """Make metatrain's trainers use these samplers and their loss weights.

    Args:
        edges: needed only to go on from a checkpoint of evenbatch 0.3 that was made with it.
        max_atoms: in place of the option `max_atoms_per_batch`. A larger structure runs alone.
        max_edges: a cap on a batch's edges, with the padding where the model pads them.
        memory_limit: measure the model, and fill this many bytes, such as "20GB".
        keep_batch_size: a training step has the option `batch_size` of structures for each rank,
            and is cut into as few batches as fit the limits.
        watch: log where the time went after each epoch, and save the cost in the current folder.
        cost: such a cost, or its path, to balance the ranks on.
        new_plan: at a restart, plan as for a new run, and not as the checkpoint's run began.
    """
    need("metatrain", "This drop-in", extra="")
    from . import _loaders  # it needs torch, and the samplers do not

    limits = Limits.checked(max_atoms, max_edges, memory_limit, cost)
    flags = _loaders.Flags(
        limits, edges=edges, keep_batch_size=keep_batch_size, watch=watch, new_plan=new_plan
    )
    _loaders.install(flags)

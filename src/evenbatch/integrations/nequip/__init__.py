"""NequIP's and Allegro's own training, with planned batches.

    train_dataloader:
      _target_: evenbatch.integrations.nequip.dataloader
      max_atoms: 512

`_loaders` builds the loaders, and `_loss` weights the terms of the loss.
"""

from ._loaders import Watching, dataloader

__all__ = ["Watching", "dataloader"]

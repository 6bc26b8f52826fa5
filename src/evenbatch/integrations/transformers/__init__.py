"""The Hugging Face Trainer.

`EvenBatchTrainer` is built up in layers, each a subclass of the one before:

1. `_loss` knows what the loss is a mean over, or asks. `_authors` finds out whose code computes it,
   `_library_losses` has the rule for transformers' models, and `_units` counts a unit in a batch.
2. `_batching` turns the user's options into `_loaders`. `_parents` and `_parallelism` refuse what
   cannot take planned batches.
3. `_evaluating` runs evaluation and prediction on such loaders, each as an `_evaluation`.
4. `_resuming` starts a run at the place that `_checkpoints` has stored.
5. `_trainer` has the public class, with `check_loss` from `_checking`.

To follow a batch through training, read `_feed`, `_steps`, `_weights` and `_backward`.

Words that these files share:

- stock: the Trainer's own, as it is without evenbatch.
- step: an optimiser step. It has one or more batches on each rank.
- term: one summand of a loss. Its unit is what it is a mean over, such as samples or labels.
- filler: a batch of weight 0, which a rank runs only to keep in step with the others.
- replica: one copy of the model. Under tensor parallelism, several processes share one.
"""

import transformers

from ...support import check_version

check_version("transformers", transformers)

from .._packed_rows import PackedCollator  # noqa: E402
from .._packing_check import check_packing  # noqa: E402
from ._trainer import EvenBatchSeq2SeqTrainer, EvenBatchTrainer  # noqa: E402
from ._watching import watch  # noqa: E402

__all__ = [
    "EvenBatchSeq2SeqTrainer",
    "EvenBatchTrainer",
    "PackedCollator",
    "check_packing",
    "watch",
]

"""The Hugging Face Trainer.

`EvenBatchTrainer` is built up in layers, each a subclass of the one before:

1. `_batching` turns the user's options into loaders, and `_parents` refuses what they would drop.
2. `_evaluating` runs evaluation and prediction on such loaders.
3. `_resuming` hands the Trainer's loop its batches, and stores and finds the place among them.
4. `_trainer` weights each batch's loss by `_shares`, in the unit that `_reduction` finds.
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

"""Run a model on packed batches, and give its outputs back by sample.

`_predict` packs buffers as a stream does, and `_running` runs their batches. `_predictions`
collects the outputs of a loop of the user's. Both cut outputs with `_cutting`. `_lowering` says how
far a cap falls after running out of memory: here, in the Trainer and in the watch's advice.
"""

from ._lowering import lowered_caps
from ._predict import predict
from ._predictions import Predictions

__all__ = ["Predictions", "lowered_caps", "predict"]

"""Recognise an error of running out of memory, whichever library or device raised it.

`predict` and calibration then try a smaller batch, and the watch adds a note.
"""

import re

# Most libraries raise a plain RuntimeError, so only its words tell. Triton's `OutOfResources` is
# left out: it is about a kernel's shared memory, which no smaller batch changes.
_WORDS = (
    "out of memory",  # torch on CUDA, ROCm, XPU and MPS; CUDA itself, also through Triton; JAX
    "can't allocate memory|not enough memory",  # torch on the CPU
    "invalid buffer size",  # torch on MPS, for one large tensor
    "PT_DEVMEM Allocation failed",  # torch on Gaudi
    "OUT_OF_(DEVICE_|HOST_)?MEMORY",  # the drivers of CUDA and of Intel's GPUs
    r"STATUS_\w*ALLOC(ATION)?_FAILED",  # cuBLAS, cuSOLVER, cuSPARSE and cuDNN
    "miopenStatusAllocFailed",  # ROCm's counterpart of cuDNN
    r"failed to allocate \d+ bytes",  # Warp
    "RESOURCE_EXHAUSTED.*allocat",  # JAX
)
# Libraries say these when they find no room for a workspace, but also for causes that no smaller
# batch removes, such as a type that they lack or a broken installation.
_DOUBTFUL_WORDS = (
    "unable to find an engine|unable to find a valid cuDNN algorithm",  # torch's convolutions
    "CUDNN_STATUS_(NOT_SUPPORTED|NOT_INITIALIZED|INTERNAL_ERROR)",
    "(CU|HIP)FFT_(ALLOC_FAILED|INTERNAL_ERROR)",
    "CUBLAS_STATUS_NOT_INITIALIZED|CUSOLVER_STATUS_INTERNAL_ERROR",  # when they make a handle
)
_CERTAIN = re.compile("|".join(_WORDS), re.IGNORECASE)
_POSSIBLE = re.compile("|".join(_WORDS + _DOUBTFUL_WORDS), re.IGNORECASE)


def is_out_of_memory(error: BaseException, *, or_may_be: bool = False) -> bool:
    """Return whether an allocation has failed, in this error or in one that it was raised from.

    Args:
        or_may_be: also accept errors that only sometimes mean a lack of memory. It is for a caller
            that can still try a smaller batch, and that raises the error itself once it cannot.
    """
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    pattern = _POSSIBLE if or_may_be else _CERTAIN
    if isinstance(error, RuntimeError) and pattern.search(str(error)):
        return True
    cause = error.__cause__
    return cause is not None and cause is not error and is_out_of_memory(cause, or_may_be=or_may_be)

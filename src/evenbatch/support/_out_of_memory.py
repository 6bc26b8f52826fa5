"""Tell an error that a smaller batch would avoid from all others."""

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
    r"failed to allocate \d+ bytes",  # Warp
    "RESOURCE_EXHAUSTED.*allocat",  # JAX
)
_PATTERN = re.compile("|".join(_WORDS), re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation has failed, in this error or in one that it was raised from."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    if isinstance(error, RuntimeError) and _PATTERN.search(str(error)):
        return True
    cause = error.__cause__
    return cause is not None and cause is not error and is_out_of_memory(cause)

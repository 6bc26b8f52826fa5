"""One function tells running out of memory from other errors, by each library's own words."""

import pytest
import torch

from evenbatch.support import is_out_of_memory

OUT_OF_MEMORY = [
    MemoryError(),
    torch.OutOfMemoryError("HIP out of memory. Tried to allocate 2.00 GiB."),
    *map(
        RuntimeError,
        [
            "CUDA error: out of memory",
            "XPU out of memory. Tried to allocate 2.00 GiB.",
            "MPS backend out of memory (MPS allocated: 17.1 GB, max allowed: 18.1 GB).",
            "Invalid buffer size: 35.16 GB",
            "UR backend failed. UR backend returns:39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
            "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
            "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
            "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
            "Triton Error [CUDA]: out of memory",
            "Failed to allocate 4294967296 bytes on device 'cuda:0'",
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8589934592 bytes.",
        ],
    ),
]
OTHERS = [
    RuntimeError("CUDA error: an illegal memory access was encountered"),
    RuntimeError("cuDNN error: CUDNN_STATUS_BAD_PARAM"),
    RuntimeError("out of resource: shared memory, Required: 131072, Hardware limit: 101376."),
    RuntimeError("RESOURCE_EXHAUSTED: Too many open files"),
    KeyError("out of memory"),
]


@pytest.mark.parametrize("error", OUT_OF_MEMORY + OTHERS, ids=repr)
def test_by_the_words_of_each_library(error):
    assert is_out_of_memory(error) == (error in OUT_OF_MEMORY)
    wrapper = ValueError("the step failed")
    wrapper.__cause__ = error
    assert is_out_of_memory(wrapper) == (error in OUT_OF_MEMORY)


@pytest.mark.parametrize("library", ["torch", "numpy", "jax.numpy"])
def test_a_real_allocation_that_fails(library):
    with pytest.raises((RuntimeError, MemoryError)) as caught:
        pytest.importorskip(library).ones((1 << 24, 1 << 24)).sum().item()
    assert is_out_of_memory(caught.value)

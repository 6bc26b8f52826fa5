"""One function tells running out of memory from other errors, by each library's own words."""

import pytest
import torch

from evenbatch import calibrate, predict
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
DOUBTFUL = [
    "FIND was unable to find an engine to execute this computation",
    "GET was unable to find an engine to execute this computation after trying 1 plans.",
    "Unable to find a valid cuDNN algorithm to run convolution",
    "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-cont",
    "cuFFT error: CUFFT_ALLOC_FAILED",
    "cuFFT error: CUFFT_INTERNAL_ERROR",
    "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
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
    assert is_out_of_memory(error, or_may_be=True) == (error in OUT_OF_MEMORY)
    wrapper = ValueError("the step failed")
    wrapper.__cause__ = error
    assert is_out_of_memory(wrapper) == (error in OUT_OF_MEMORY)


@pytest.mark.parametrize("library", ["torch", "numpy", "jax.numpy"])
def test_a_real_allocation_that_fails(library):
    with pytest.raises((RuntimeError, MemoryError)) as caught:
        pytest.importorskip(library).ones((1 << 24, 1 << 24)).sum().item()
    assert is_out_of_memory(caught.value)


def failing_above(most, words):
    def run(batch):
        if len(batch) > most:
            raise RuntimeError(words)
        return batch

    return run


@pytest.mark.parametrize("words", DOUBTFUL)
def test_predict_tries_less_after_a_doubtful_error_and_raises_it_for_one_sample(words):
    samples, options = ["ab"] * 12, {"measure": len, "max_total": 16, "oversize": "skip"}
    assert list(predict(failing_above(3, words), samples, **options)) == samples
    with pytest.raises(RuntimeError) as caught:
        list(predict(failing_above(0, words), samples, **options))
    assert caught.value.args == (words,)


def test_so_does_calibrate():
    dataset, model = [torch.ones(1 + n % 5, 4) for n in range(60)], torch.nn.Linear(4, 64)

    def calibrated(most):
        def step(samples):
            model(torch.cat(failing_above(most, DOUBTFUL[0])(samples))).square().sum().backward()

        return calibrate(step, dataset, list, 10**6, state=model, sizes=[*map(len, dataset)])

    assert calibrated(most=40).out_of_memory > 0
    with pytest.raises(RuntimeError, match=DOUBTFUL[0]):
        calibrated(most=0)

"""A device that computes on the CPU, and is as strict as a GPU. `install` cannot be undone.

It refuses a CPU tensor in arithmetic, `.numpy()`, and a CPU tensor in a collective of the main
group, as CUDA and NCCL do. It has no streams, and no count of its memory.
"""

import dataclasses
import functools

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "second"
aten = torch.ops.aten
# CUDA lets these have tensors on both sides.
_CROSSING = {aten.copy_, aten._to_copy, aten.index, aten.index_put, aten.index_put_}
# The host must know a value before it can go on from these.
_READING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero}
_MADE_WITHOUT_A_TENSOR = ("empty.memory_format", "empty_strided", "arange", "arange.start")
_MADE_WITHOUT_A_TENSOR += ("arange.start_step",)
_libraries, _carriers = [], []


@dataclasses.dataclass
class Counts:
    reads: int = 0  # times that the host would have waited for the device
    collectives: int = 0  # of the main group
    largest: int = 0  # bytes in one tensor


counts = Counts()


class SecondTensor(torch.Tensor):
    """Its values are those of `values_on_cpu`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=f"{NAME}:0")
        tensor.values_on_cpu = values
        counts.largest = max(counts.largest, values.numel() * values.element_size())
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"SecondTensor({self.values_on_cpu})"

    def __reduce_ex__(self, protocol):  # so that checkpoints load anywhere
        return self.cpu().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        # In inference mode, operations such as `to` and `item` arrive whole.
        if operation.namespace == "aten" and torch.is_inference_mode_enabled():
            result = operation.decompose(*arguments, **options or {})
            if result is not NotImplemented:
                return result
        return _computed(operation, *arguments, **options or {})


def _computed(operation, *arguments, **options):
    _refuse_mixing(operation, tree_leaves((arguments, options)))
    leaves_device = options.get("device") == torch.device("cpu")
    is_copy_to_host = operation is aten.copy_.default and type(arguments[0]) is not SecondTensor
    counts.reads += leaves_device or is_copy_to_host or _needs_values(operation, arguments)
    counts.collectives += operation.namespace == "c10d"

    plain, named = tree_map_only(SecondTensor, lambda t: t.values_on_cpu, (arguments, options))
    if "device" in named:
        named["device"] = "cpu"
    result = operation(*tree_map_only(torch.ScriptObject, _carrier_for, plain), **named)
    if operation.namespace == "aten" and operation._schema.is_mutable and torch.is_tensor(result):
        changed = options.get("out", arguments[0])
        if changed.shape != result.shape:
            changed.data = SecondTensor(result)
        return changed
    return result if leaves_device else tree_map_only(torch.Tensor, SecondTensor, result)


def _refuse_mixing(operation, values):
    on_cpu = [value for value in values if type(value) is torch.Tensor and value.ndim]
    if operation.overloadpacket is aten.index and type(values[0]) is not SecondTensor:
        raise RuntimeError("Indices must be on the CPU, or on the device of what they index")
    if on_cpu and operation.overloadpacket not in _CROSSING:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")


def _needs_values(operation, arguments):
    if operation.overloadpacket is aten.index:  # a mask decides the shape of the result
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return operation.overloadpacket in _READING


def _carrier_for(script_object):
    is_group = "ProcessGroup" in str(script_object._type())
    return _carriers[0].boxed() if is_group else script_object


def _copy_from(source, target, non_blocking=False):
    target.values_on_cpu.copy_(source)
    return target


def install():
    """Register the device with torch, and return it."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME)
    torch._C._accelerator_isAllocatorInitialized = lambda: False
    # torch forgets what a library has registered once nothing refers to it.
    _libraries.extend(torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    any_operation, core = _libraries
    any_operation.fallback(_computed, "PrivateUse1")
    for name in _MADE_WITHOUT_A_TENSOR:
        packet, _, overload = name.partition(".")
        operation = getattr(getattr(aten, packet), overload or "default")
        core.impl(operation, functools.partial(_computed, operation), "PrivateUse1")
    core.impl("_copy_from", _copy_from, "PrivateUse1")
    return torch.device(NAME, 0)


def start_group():
    """Start a main group that serves only this device. A hidden gloo group carries its values."""
    dist.Backend.register_backend(
        "strict", lambda *arguments: dist.ProcessGroupGloo(*arguments), devices=[NAME]
    )
    dist.init_process_group(f"{NAME}:strict")
    _carriers.append(dist.new_group(backend="gloo"))

"""A pretended GPU, which computes on the CPU but is as strict as CUDA about where tensors live.

It shows that the GPU paths put each tensor in the right place. It says nothing of CUDA's kernels, streams or compiler.
Importing this changes torch for the whole process.
"""

import contextlib
from collections import Counter

import torch
import torch._dynamo
import torch.utils._device
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
DEVICE, aten, calls = torch.device("pretend:0"), torch.ops.aten, Counter()
TAKE_CPU_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        with torch.inference_mode(inner.is_inference()):
            shape = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
            outer = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=DEVICE, **shape)
        outer.inner = inner
        return outer

    def __repr__(self):
        return f"OnDevice({self.inner})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs, kind = dict(kwargs or {}), operation.overloadpacket
        checked = [args[0], *args[2:]] if kind in TAKE_CPU_INDICES else [] if kind is aten.copy_ else [args, kwargs]
        if any(type(t) is not cls and t.dim() for t in tree_leaves(checked) if isinstance(t, torch.Tensor)):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
        calls[kind.__name__] += 1
        stays = (kwargs.get("device") or DEVICE).type == DEVICE.type
        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        if kind is aten.to:  # inference mode passes it on whole
            with torch.inference_mode(False):
                return operation.decompose(
                    *args, **(kwargs | ({"device": DEVICE} if stays and "device" in kwargs else {}))
                )
        plain_args, plain_kwargs = tree_map_only(cls, lambda outer: outer.inner, (args, kwargs))
        result = operation(*plain_args, **plain_kwargs)
        if result is not None and operation._schema.is_mutable:
            return args[0]
        return tree_map_only(torch.Tensor, cls, result) if stays else result


@torch.library.impl("aten::empty.memory_format", "privateuseone")
def empty(size, *, dtype=None, **_):
    return OnDevice(torch.empty(size, dtype=dtype))


@torch.library.impl("aten::empty_strided", "privateuseone")
def empty_strided(size, stride, *, dtype=None, **_):
    return OnDevice(torch.empty_strided(size, stride, dtype=dtype))


def made_on_cpu(factory):
    def make(*args, **kwargs):
        if str(kwargs.get("device")).startswith(("cuda", "pretend")):
            return factory(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        return factory(*args, **kwargs)

    return make


def for_cuda(to):
    return lambda self, *args, **kwargs: to(self, *(DEVICE if str(a)[:4] == "cuda" else a for a in args), **kwargs)


torch.utils._device._device_constructors()  # caches the real ones
torch.Tensor.to, torch.nn.Module.to = for_cuda(torch.Tensor.to), for_cuda(torch.nn.Module.to)
torch.tensor, torch.zeros, torch.arange = map(made_on_cpu, (torch.tensor, torch.zeros, torch.arange))
torch.Tensor.pin_memory = lambda self: self
torch.nn.Module.compile = lambda self, **_: None
torch.cuda.Stream, torch.cuda.stream = object, contextlib.nullcontext
torch.cuda.device_count, torch.cuda.get_device_name = lambda: 1, lambda: "pretend"
torch.cuda.is_bf16_supported = lambda *_: False
torch.autograd.set_multithreading_enabled(False)

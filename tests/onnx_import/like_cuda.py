"""Makes PyTorch's CPU ops differ as its CUDA ones are known to, and treats the CPU as two devices.

The arithmetic follows aten/src/ATen/native/cuda (BinaryDiv*Kernel.cu, ReduceMomentKernel.cu, ScanUtils.cuh), and the
missing types OpInfo's `dtypesIfCUDA`. Our own ops are left alone, since on a GPU they are kernels.
"""

import itertools

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

aten = torch.ops.aten

FLOATS_ONLY = {
    *(aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm, aten.addmv, aten.addbmm, aten.baddbmm, aten.convolution),
    *(aten.avg_pool2d, aten.avg_pool3d, aten.max_pool2d_with_indices, aten.max_pool3d_with_indices),
    *(aten.upsample_bilinear2d, aten.upsample_bicubic2d, aten._upsample_bilinear2d_aa),
}
SCANS = {aten.cumsum: torch.add, aten.cumprod: torch.mul}


def times_reciprocal(x, number, dtype):
    wide = torch.promote_types(dtype, torch.float32)
    return x.to(wide) * (1 / torch.tensor(number, dtype=wide))


class Arithmetic(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        op, kwargs, x = func.overloadpacket, kwargs or {}, args[0] if args else None
        if (op in FLOATS_ONLY and not x.is_floating_point()) or (op is aten.scatter_reduce and x.dtype == torch.bool):
            raise NotImplementedError(f"{op} is not implemented for {x.dtype} on CUDA")
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or not result.numel():
            return result
        if op is aten._to_copy and x.is_floating_point() and result.dtype in (torch.int32, torch.int64):
            limits = torch.iinfo(result.dtype)  # a GPU saturates, where x86 gives the lowest integer
            return result.masked_fill(x.double() >= limits.max, limits.max).masked_fill(x.double().isnan(), 0)
        if not result.is_floating_point():
            return result
        if op in (aten.div, aten.floor_divide) and isinstance(args[1], (int, float)):
            rounding = "floor" if op is aten.floor_divide else kwargs.get("rounding_mode")
            quotient = times_reciprocal(x, args[1], result.dtype)
            return result.copy_(getattr(quotient, rounding)() if rounding else quotient)
        if op is aten.mean:
            total = x.to(torch.promote_types(x.dtype, torch.float32)).sum(*args[1:])
            return result.copy_(times_reciprocal(total, x.numel() // result.numel(), result.dtype))
        if op in SCANS and x.ndim:  # the running result is kept in the tensor's own type
            return torch.stack(list(itertools.accumulate(x.unbind(args[1]), SCANS[op])), args[1])
        return result


class Devices(TorchFunctionMode):
    """A `torch.device` stands for the GPU. A tensor made with no device, with "cpu" or by `.cpu()` is on the host."""

    def __init__(self):
        super().__init__()
        self.on_host = WeakIdKeyDictionary()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        leaves = pytree.tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        hosts = [tensor for tensor in tensors if tensor in self.on_host]
        if func is torch.Tensor.numpy and not hosts:
            raise RuntimeError("numpy() of a tensor on the GPU")
        is_indexing = func is torch.Tensor.__getitem__ and args[0] not in self.on_host
        if len(hosts) < len(tensors) and any(tensor.ndim for tensor in hosts) and not is_indexing:
            raise RuntimeError(f"{func.__name__} got tensors on the host and on the GPU")
        result = func(*args, **kwargs)
        if func is torch.Tensor.cpu or any(isinstance(leaf, str) and leaf == "cpu" for leaf in leaves):
            to_host = True
        else:
            to_host = len(hosts) == len(tensors) and not any(isinstance(leaf, torch.device) for leaf in leaves)
        if isinstance(result, torch.Tensor) and any(result is t and (t in self.on_host) != to_host for t in tensors):
            result = result.view_as(result)  # between two devices it would have been another tensor
        for leaf in pytree.tree_leaves(result) if to_host else ():
            if isinstance(leaf, torch.Tensor):
                self.on_host[leaf] = True
        return result


class LikeCuda(torch.nn.Module):
    """An imported module on the CPU, whose weights and inputs are taken to be on the GPU."""

    def __init__(self, module):
        super().__init__()
        self.module, self.output_names = module, module.output_names

    def forward(self, *inputs):
        with Arithmetic(), Devices() as devices:
            results = self.module(*inputs)
        if any(leaf in devices.on_host for leaf in pytree.tree_leaves(results) if isinstance(leaf, torch.Tensor)):
            raise RuntimeError("a result is on the host")
        return results

"""The GPU's launch path, with Triton's own driver and launchers, down to a mock of libcuda. test_gpu_path.py runs it.

Usage: python -m tests.runtime.mock_launches FOLDER ROW..., where the rows are those of `OPS`.
"""

import collections
import concurrent.futures
import ctypes
import dataclasses
import os
import re
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver
from triton.tools.tensor_descriptor import TensorDescriptor

import tritonops
from tests.autograd.ops import OPS
from tritonops.offline import ahead
from tritonops.runtime import Launch, launching, modes
from tritonops.runtime.targets import TARGETS

FORMATS = {"i32": "i", "i64": "q", "u64": "Q", "u1": "?", "fp32": "f", "fp64": "d"}
INTERNALS = {f"tritonops.offline.{name}" for name in ("compiler", "interpreter", "corrections", "sanitizer")}


def install_mock(folder):
    library, include = folder / "libcuda.so.1", Path(triton.__file__).parent / "backends/nvidia/include"
    source = Path(__file__).with_name("mock_cuda.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-I", include, source, "-o", library], check=True
    )
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    cuda = ctypes.CDLL(library)
    torch.cuda.current_device = lambda: 0
    torch.cuda.set_device = lambda device: cuda.cuCtxSetCurrent(ctypes.c_void_p(1))
    torch.cuda.get_device_capability = lambda device: (9, 0)
    compile_ahead_of_the_driver()
    driver = CudaDriver()
    driver.get_current_stream = lambda device: 0
    triton.runtime.driver.set_active(driver)
    return cuda


def compile_ahead_of_the_driver():
    """As a model's first call does, for a launch with descriptors that comes again below."""
    card = dataclasses.replace(TARGETS["sm_90"], card="mock")
    with tritonops.dry_run(card, compile=False) as launches:
        tritonops.matmul(*[torch.empty(2048, 2048, dtype=torch.bfloat16)] * 2)
    with mock.patch.object(ahead._Job, "is_cached", return_value=False):
        assert ahead.compile_planned(card, launches, jobs=1)


def parameters(kind, value):
    """The bytes of each parameter that an argument of this type should become."""
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from parameters(*pair)
    elif isinstance(value, TensorDescriptor):
        yield struct.pack("Q120x", value.base.data_ptr())
        yield from (struct.pack("i", size) for size in value.shape)
        yield from (struct.pack("q", stride) for stride in value.strides)
    elif kind != "constexpr":
        yield struct.pack("Q", value.data_ptr()) if kind[0] == "*" else struct.pack(FORMATS[kind], value)


def declared_sizes(kernel):
    declared = re.findall(
        r"\.param .*?\.[usbf](\d+) .*?(?:\[(\d+)\])?,?\n", kernel.asm["ptx"].split(".entry")[1].split(")")[0]
    )
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]


def checked_launcher(cuda):
    """A mode that launches as on a GPU, and holds what reaches the driver to the arguments and the kernel's code."""
    pending = []

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p))
    def on_launch(grid, pointers):
        sizes = pending.pop()
        pending.append((tuple(grid[:3]), [ctypes.string_at(pointers[n], size) for n, size in enumerate(sizes)]))

    def execute(plan, operands):
        ctypes.c_void_p.in_dll(cuda, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
        kernel = plan.kernel.warmup(*operands, grid=plan.grid, **plan.arguments)
        values = dict(zip(plan.kernel.arg_names, operands, strict=False)) | plan.arguments
        expected = [part for name, kind in kernel.src.signature.items() for part in parameters(kind, values.get(name))]
        expected += [bytes(8)] * 2  # Triton's two scratch buffers, for which nobody has set an allocator
        assert sum(declared_sizes(kernel)) <= 4096, f"{kernel.name} has more parameters than older drivers take"
        for _ in range(2):  # a plan's second launch skips Triton's search
            pending.append(declared_sizes(kernel))
            assert launching._launch_on_gpu(0, plan, operands) is kernel
            assert pending.pop() == ((*plan.grid, 1, 1)[:3], expected), kernel.name
        assert plan.launchers
        return Launch._of(plan, kernel)

    return modes.Mode(TARGETS["sm_90"], execute)


def step(function, inputs):
    y = function(*inputs)
    if y.requires_grad:
        torch.autograd.grad(y, [tensor for tensor in inputs if tensor.requires_grad], y)


def with_descriptors():
    """Large enough for boxes, with a stride and an odd size, and for a persistent matmul."""
    x, w = (torch.empty(shape, dtype=torch.bfloat16).movedim(-1, 1) for shape in [(64, 29, 29, 128), (128, 3, 3, 128)])
    step(lambda x, w: tritonops.conv(x, w, None, 2, 1, activation="relu"), [x.requires_grad_(), w.requires_grad_()])
    tritonops.matmul(*[torch.empty(2048, 2048, dtype=torch.bfloat16)] * 2)


def fused_network():
    """The epilogues of blocks take the most deeply nested arguments."""
    layers = [tritonops.nn.ConvNormAct(8, 8, 1) for _ in range(2)]
    model, x = tritonops.optimize(torch.nn.Sequential(*layers)), torch.empty(2, 8, 5, 5)
    model(x).backward(x)
    with torch.no_grad():
        model.eval()(x)
    ops, running = torch.ops.tritonops, layers[0].norm
    ops.sync_batch_norm_join(ops.sync_batch_norm_message(x, None, 1, 3), running.running_mean, running.running_var, 0.1)


def main(folder, *rows):
    sys.modules.update(dict.fromkeys(INTERNALS))  # so that importing one raises
    with modes.entered(checked_launcher(install_mock(Path(folder)))) as launches:
        for name in rows:
            step(OPS[name].ours(name), OPS[name].inputs(device="cpu"))
        tritonops.cat([torch.empty(2, 3, 5)[..., : 1 + n % 4] for n in range(64)], 2)
        with_descriptors()
        for start, number in ((0, 2), (1, 2), (0, 1), (0, 2**40)):  # one plan, whose operands Triton tells apart
            tritonops.add(torch.empty(65, dtype=torch.int64)[start : start + 64], number)
        fused_network()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:  # a thread without a context, as autograd's is
            pool.submit(lambda: tritonops.matmul(*[torch.empty(2048, 2048, dtype=torch.bfloat16)] * 2)).result()
    print(dict(collections.Counter(launch.name for launch in launches)))


if __name__ == "__main__":
    main(*sys.argv[1:])

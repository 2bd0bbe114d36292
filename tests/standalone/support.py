"""Emits and builds a program, and runs its library on a mock driver whose launches go to Triton's interpreter."""

import contextlib
import ctypes
import importlib
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import torch
import triton

from tests.runtime.mock_launches import declared_sizes, parameters
from tritonops.geometry import span
from tritonops.offline.modes import compiled, interpreter_mode
from tritonops.replay.tape import Descriptor, View
from tritonops.runtime.relaunching import descriptor_like
from tritonops.runtime.targets import TARGETS

INCLUDE = Path(triton.__file__).parent / "backends/nvidia/include"
H100 = TARGETS["sm_90"]


def emit(model, folder, **options):
    """Write the folder, and return the inference that the program was written from, if there is one."""
    onnx.save(model, path := folder.with_suffix(".onnx"))
    command = importlib.import_module("tritonops.cli.emit")
    with mock.patch.object(command, "program_files", wraps=command.program_files) as writing:
        command.emit(path, folder, **options)
    return writing.call_args and writing.call_args.args[0]


def build(folder, driver=None):
    flags = [f"CPPFLAGS=-DDRIVER_LIBRARY='\"{driver}\"'"] * bool(driver)
    subprocess.run(["make", "-s", f"CUDA_INCLUDE={INCLUDE}", "CXXFLAGS=-Wall -Werror", *flags], cwd=folder, check=True)


def build_mock(folder):
    source, library = Path(__file__).parents[1] / "runtime/mock_cuda.c", folder / "mock.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-I", INCLUDE, source, "-o", library], check=True)
    return library


def _at(address, view):
    dtype = view.buffer.dtype
    memory = (ctypes.c_char * (max(span(view.shape, view.strides), 1) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(view.shape, view.strides)


def _operand(kind, value, received):
    """Make tensors of the addresses that the driver got. `received` yields the bytes of each parameter."""
    if isinstance(kind, tuple):
        return tuple.__new__(type(value), [_operand(*pair, received) for pair in zip(kind, value, strict=True)])
    if isinstance(value, Descriptor):
        address, *_ = [next(received) for _ in range(1 + 2 * len(value.fields["shape"]))]
        return descriptor_like(value.fields, _at(int.from_bytes(address[:8], "little"), value.base))
    bits = b"" if kind == "constexpr" else next(received)
    return _at(int.from_bytes(bits, "little"), value) if isinstance(value, View) else value


@contextlib.contextmanager
def interpreting(driver, inference):
    """Run each launch that reaches the driver on the memory that it names, and hold its numbers to the plan's."""
    steps, errors = [*inference.preparation.steps], []

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p))
    def on_launch(config, pointers):
        try:
            steps.extend([] if steps else inference.tape.steps)
            plan, *operands = steps.pop(0).args
            kernel = compiled(inference.origins[plan][1], H100).kernel
            received = [ctypes.string_at(pointers[n], size) for n, size in enumerate(declared_sizes(kernel))]
            values = dict(zip(plan.kernel.arg_names, operands, strict=False)) | plan.arguments
            rest, kinds = iter(received), kernel.src.signature
            values = {name: _operand(kind, values.get(name), rest) for name, kind in kinds.items()}
            assert [part for name in kinds for part in parameters(kinds[name], values[name])] == received[:-2]
            assert config[:7] == [*(*plan.grid, 1, 1)[:3], 32 * kernel.metadata.num_warps, 1, 1, kernel.metadata.shared]
            interpreter_mode(H100, sanitize=False).execute(plan, tuple(values.values())[: len(operands)])
        except Exception as error:
            errors.append(error)

    hook = ctypes.c_void_p.in_dll(driver, "on_launch")
    hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value
    try:
        yield
    finally:
        hook.value = None
    if errors:
        raise errors[0]
    assert not steps


def load_library(folder):
    library = ctypes.CDLL(folder / "libmodel.so")
    library.model_create.restype, library.model_error.restype = ctypes.c_void_p, ctypes.c_char_p
    library.model_run.argtypes, library.model_destroy.argtypes = [ctypes.c_void_p] * 4, [ctypes.c_void_p]
    return library


def addresses(tensors):
    return (ctypes.c_uint64 * len(tensors))(*[tensor.data_ptr() for tensor in tensors])


def run_library(folder, driver, inference, *calls):
    """Create the model once, and run it on each list of arrays. Returns a list of arrays for each."""
    library, driver, results = load_library(folder), ctypes.CDLL(driver), []
    with interpreting(driver, inference):
        model = library.model_create(bytes(folder / "weights.bin"))
        assert model, library.model_error()
        for arrays in calls:
            inputs = [torch.tensor(array) for array in arrays]
            outputs = [torch.full_like(each, 77) for each in inference.outputs]
            assert not library.model_run(model, addresses(inputs), addresses(outputs), None), library.model_error()
            assert all(np.array_equal(*pair) for pair in zip(inputs, arrays, strict=True))
            results.append([each.numpy() for each in outputs])
        library.model_destroy(model)
    assert not ctypes.c_int.in_dll(driver, "allocations").value
    return results

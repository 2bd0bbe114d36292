"""Compiling many launches at once, on every core. Triton's cache on disk then hands each kernel to its launch.

Triton's front end holds the GIL, so the workers are processes. Forking the caller is unsafe beside CUDA and threads,
and multiprocessing's spawn would run its script again. So a fresh Python imports the kernels once, and forks.
"""

from __future__ import annotations

import contextlib
import functools
import linecache
import math
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import triton
from rich.console import Console
from rich.progress import Progress
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import jit

from tritonops.runtime import kernel_cache, relaunching
from tritonops.runtime.plans import Launch, Plan
from tritonops.runtime.targets import Target

_CONTROL_GROUP = Path("/sys/fs/cgroup")
_FEW = 3  # So few kernels compile here in the time that a worker needs to start.
_FAILED, _WORKED = b"\0", b"\1"  # No import prints these.


def cores() -> int:
    """Return this process's share of the cores, within a container's quota and among the ranks of torchrun."""
    usable = min(len(os.sched_getaffinity(0)), _quota())
    return max(math.ceil(usable) // _local_rank()[1], 1)


def _quota() -> float:
    """Return the cores' worth of time that a container allows, by version 2 or version 1 of the control groups."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # Without a limit, the quota is "max" or -1.
            quota, period = (int(word) for name in names for word in (_CONTROL_GROUP / name).read_text().split())
            return quota / period if quota > 0 else math.inf
    return math.inf


def _local_rank() -> tuple[int, int]:
    """Return this process's number among those that torchrun has started on this machine, and their count."""
    return int(os.environ.get("LOCAL_RANK") or 0), int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


class _NotCached(Exception):
    pass


class _Probe(ASTSource):
    """A source that raises if it is not cached. Triton asks for the IR only after it has looked in its cache."""

    def make_ir(self, *_: Any) -> None:
        raise _NotCached


class _Job(NamedTuple):
    """One specialisation of a kernel."""

    key: str
    source: tuple[Any, ...]  # the arguments of ASTSource
    options: dict[str, Any]
    target: Target

    def is_cached(self) -> bool:
        try:
            triton.compile(_Probe(*self.source), _gpu_target(self.target), self.options)
        except _NotCached:
            return False
        return True

    def compile(self) -> bool:
        """Returns whether it worked."""
        try:
            kernel = triton.compile(ASTSource(*self.source), _gpu_target(self.target), self.options)
            if self.target.card and self.target.backend == "cuda":
                from triton.backends.nvidia import driver as nvidia

                if hasattr(nvidia, "make_launcher"):  # Triton 3.6 has the C compiler build one for each signature.
                    if nvidia.PyCUtensorMap is None:  # A launcher keeps this type as it finds it when it is loaded.
                        nvidia.CudaUtils()
                    nvidia.CudaLauncher(kernel.src, kernel.metadata)
        except Exception:
            return False
        return True


def _gpu_target(target: Target) -> GPUTarget:
    return GPUTarget(target.backend, target.arch, target.warp_size)


def missing_kernels(target: Target, launches: Iterable[tuple[Plan, Sequence[Any]]]) -> list[_Job]:
    """Specialise as `JITFunction.run` does, but without Triton's driver, which other threads may be using."""
    kernel_cache.adopt()
    backend, jobs = make_backend(_gpu_target(target)), {}
    binder = functools.cache(
        lambda kernel: jit.create_function_from_signature(kernel.signature, kernel.params, backend)
    )
    knobs = {"debug": triton.knobs.runtime.debug, "instrumentation_mode": triton.knobs.compilation.instrumentation_mode}
    for plan, operands in sorted(launches, key=lambda each: not each[0].issued_flops):  # GEMMs take longest.
        kernel, arguments = plan.kernel, plan.arguments | knobs
        options, *source = kernel._pack_args(backend, arguments, *binder(kernel)(*operands, **arguments))
        key = ASTSource(kernel, *source).hash() + options.hash()
        jobs[key] = _Job(key, (kernel, *source), vars(options), target)
    return [job for job in jobs.values() if not job.is_cached()]


def compile_ahead(target: Target, launches: Iterable[tuple[Plan, Sequence[Any]]], jobs: int | None = None) -> int:
    """Compile those of the (plan, operands) whose kernels Triton's cache lacks. Returns how many kernels that was.

    Only the types and alignment of the operands matter, so they may be on any device. A terminal gets a progress bar.
    A kernel that fails to compile gets a warning, and is left for its launch to report.
    """
    if relaunching.PLAIN_LAUNCH and target.card:
        return 0
    try:
        missing = missing_kernels(target, launches)
        done = _compile_all(_own_share_first(missing), jobs or cores()) if missing else 0
    except Exception as error:  # A launch must not depend on Triton's private names, or on starting a process.
        warnings.warn(f"tritonops: cannot compile ahead, so each launch will compile: {error!r}", stacklevel=2)
        return 0
    if done < len(missing):
        warnings.warn(f"tritonops: {len(missing) - done} kernels did not compile ahead of their launch", stacklevel=2)
    return done


def compile_planned(target: Target, launches: Iterable[Launch], jobs: int | None = None) -> int:
    """Compile the list of `dry_run(target, compile=False)`, less what other threads launched on a GPU."""
    return compile_ahead(target, [(each._plan, each._operands) for each in launches if each.kernel is None], jobs)


def _own_share_first(missing: Sequence[_Job]) -> list[_Job]:
    """Order the jobs so that ranks with one list compile different kernels, and then find the others in the cache."""
    rank, ranks = _local_rank()
    return [job for turn in range(ranks) for job in missing[(rank + turn) % ranks :: ranks]]


def _compile_all(missing: Sequence[_Job], jobs: int) -> int:
    workers = min(jobs - 1, len(missing) - _FEW)
    outcomes = _with_workers(missing, workers) if workers > 0 else (job.compile() for job in missing)
    console = Console(stderr=True)
    with contextlib.closing(outcomes):
        if not console.is_terminal:
            return sum(outcomes)
        with Progress(console=console, transient=True, redirect_stdout=False) as bar:  # Other threads may print.
            return sum(bar.track(outcomes, len(missing), description=f"tritonops: compiling {len(missing)} kernels"))


class _KernelPickler(pickle.Pickler):
    """Sends a kernel by its name or, if it was generated, as its source."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, jit.JITFunction):
            return NotImplemented
        function, file = value.fn, value.fn.__code__.co_filename
        if file.startswith("<"):
            return _generated, (function.__module__, function.__name__, file, "".join(linecache.getlines(file)))
        return pkgutil.resolve_name, (f"{function.__module__}:{function.__qualname__}",)


def _generated(module: str, name: str, file: str, source: str) -> Any:
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace: dict[str, Any] = {"__name__": module}
    exec(compile(source, file, "exec", dont_inherit=True), namespace)
    return namespace[name]


def _claimed(queue: int, missing: Sequence[_Job]) -> Iterator[_Job]:
    """Yield the jobs whose numbers this process reads from `queue`. All share its position, so each is read once."""
    while number := os.read(queue, 4):
        yield missing[int.from_bytes(number)]


def _with_workers(missing: Sequence[_Job], workers: int) -> Generator[bool, None, None]:
    """Yields for each job, as it ends, whether it worked. This process compiles too, while the workers start."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OMP_NUM_THREADS": "1"}
    environment["TRITON_CACHE_DIR"] = str(kernel_cache.writable_folder())
    # Files, since a pipe would never end if a DataLoader forked meanwhile and its workers kept it open.
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile(buffering=0) as queue:
        _KernelPickler(request).dump(missing)
        queue.write(b"".join(number.to_bytes(4) for number in range(len(missing))))
        request.seek(0)
        queue.seek(0)
        command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve({workers}, {queue.fileno()})"]
        pipes: Any = {"stdin": request, "stdout": subprocess.PIPE, "pass_fds": [queue.fileno()], "bufsize": 0}
        with subprocess.Popen(command, env=environment, process_group=0, **pipes) as server:
            own = 0
            try:
                for job in _claimed(queue.fileno(), missing):
                    own += 1
                    yield job.compile()
                    yield from _reports(server.stdout, wait=False)
                if own < len(missing):
                    yield from _reports(server.stdout)
                    server.wait()
            finally:
                if server.poll() is None:
                    os.killpg(server.pid, signal.SIGKILL)


def _reports(pipe: Any, wait: bool = True) -> Iterator[bool]:
    """Yield whether each job worked, until the workers end or, without `wait`, have nothing more to say."""
    os.set_blocking(pipe.fileno(), wait)
    while report := pipe.read(1):
        if report in (_FAILED, _WORKED):
            yield report == _WORKED


def _serve(workers: int, queue: int) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # A worker whose caller is gone ends at its next report.
    reports = os.dup(sys.stdout.fileno())
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Triton prints what ptxas rejects.
    missing = pickle.load(sys.stdin.buffer)
    children: list[int] = []
    missing[0].is_cached()  # This hashes all of Triton, once for every worker.
    for _ in range(workers - 1):
        if not (child := os.fork()):
            children = []
            break
        children.append(child)
    for job in _claimed(queue, missing):
        os.write(reports, _WORKED if job.compile() else _FAILED)
    for child in children:
        os.waitpid(child, 0)
    os._exit(0)  # Unloading PyTorch would only keep the caller waiting.

"""Running tasks in other processes, so that an illegal access, a crash or a hang loses one task."""

from __future__ import annotations

import collections
import contextlib
import math
import multiprocessing
import os
import pickle
import re
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import connection
from typing import Any, NamedTuple, Self

import torch

from tritonops.errors import ArgumentError

OUT_OF_TIME = "the run's time was up"


class Task(NamedTuple):
    steps: Callable[[], Iterator[Any]]  # picklable; it yields its result so far, as often as it likes
    seconds: float = math.inf  # allowed from one yield to the next


class Outcome(NamedTuple):
    number: int  # of its task
    value: Any  # the last that the task yielded, or None
    failure: str | None = None


def explain(error: BaseException) -> str:
    """Describe an error in one line. One that is no fault of the input also prints its traceback."""
    text = next((line.strip() for line in str(error).splitlines() if line.strip()), "")[:300]
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)) or re.search(
        "can't allocate memory|calculation overflow", text
    ):
        return "out of memory"
    if isinstance(error, ArgumentError):
        return text
    traceback.print_exception(error)
    return f"{type(error).__name__}: {text}"


def _messages(task: Task) -> Iterator[tuple[bool, Any]]:
    """Run a task. Yield (False, value) for each step, and then (True, the failure or None)."""
    try:
        for value in task.steps():
            yield False, value
    except Exception as error:
        yield True, explain(error)
    else:
        yield True, None


def _is_gpu_lost() -> bool:
    """Whether every call of CUDA in this process now fails, as it does after an illegal access."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def _serve(pipe: connection.Connection, environment: dict[str, str], threads: int) -> None:
    os.setpgid(0, 0)  # so that stopping this process stops the compilers that it started
    os.environ.update(environment)
    torch.set_num_threads(threads)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            for done, value in _messages(pickle.loads(pipe.recv_bytes())):
                pipe.send_bytes(pickle.dumps((done, value, done and _is_gpu_lost())))


class _Worker:
    def __init__(self, threads: int) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])  # then a fresh worker costs a second, not five
        self.pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, dict(os.environ), threads))
        self._process.start()
        far_end.close()
        self.is_fit = True

    def begin(self, number: int, task: Task) -> None:
        self._outcome, self._seconds = Outcome(number, None), task.seconds
        self.due = time.monotonic() + task.seconds
        with contextlib.suppress(ConnectionError):  # `poll` then finds it dead
            self.pipe.send_bytes(pickle.dumps(task))

    def poll(self, deadline: float) -> Outcome | None:
        """Return the outcome, once the task has ended in any way."""
        try:
            while self.pipe.poll():
                done, value, is_gpu_lost = pickle.loads(self.pipe.recv_bytes())
                if done:
                    self.is_fit = not is_gpu_lost
                    return self._outcome._replace(failure=value)
                self._outcome, self.due = self._outcome._replace(value=value), time.monotonic() + self._seconds
        except (EOFError, ConnectionError):
            self._process.join(5)
            code = self._process.exitcode or 0
            failure = f"its process died: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}"
        else:
            if time.monotonic() < min(self.due, deadline):
                return None
            failure = OUT_OF_TIME if deadline < self.due else f"it was stopped after {self._seconds:g} s"
        self.is_fit = False
        return self._outcome._replace(failure=failure)

    def stop(self) -> None:
        assert self._process.pid
        with contextlib.suppress(ProcessLookupError):  # it has no group of its own yet, or any more
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join(10)
        self.pipe.close()


class Workers:
    """Runs tasks in processes that last until a task kills one. With no `jobs`, tasks run in this one."""

    def __init__(self, jobs: int) -> None:
        self._jobs, self._busy, self._idle = jobs, list[_Worker](), list[_Worker]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._busy + self._idle:
            worker.stop()

    def run(self, tasks: Sequence[Task], deadline: float = math.inf) -> Iterator[Outcome]:
        """Yield outcomes in the tasks' order. No task starts after `deadline`, which is on `time.monotonic`."""
        waiting, ended, turn = collections.deque(enumerate(tasks)), dict[int, Outcome](), 0
        while self._busy or (waiting and time.monotonic() < deadline):
            if not self._jobs:
                number, task = waiting.popleft()
                yield Outcome(number, *[None, *(value for _, value in _messages(task))][-2:])
                continue
            while waiting and len(self._busy) < self._jobs and time.monotonic() < deadline:
                threads = max(torch.get_num_threads() // self._jobs, 1)
                self._busy.append(self._idle.pop() if self._idle else _Worker(threads))
                self._busy[-1].begin(*waiting.popleft())
            ended |= {outcome.number: outcome for outcome in self._collect(deadline)}
            while turn in ended:
                yield ended.pop(turn)
                turn += 1

    def _collect(self, deadline: float) -> Iterator[Outcome]:
        connection.wait([worker.pipe for worker in self._busy], timeout=0.5)
        for worker in list(self._busy):
            if outcome := worker.poll(deadline):
                self._busy.remove(worker)
                if worker.is_fit:
                    self._idle.append(worker)
                else:
                    worker.stop()
                yield outcome

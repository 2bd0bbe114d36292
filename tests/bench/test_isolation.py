import functools
import os
import signal
import time

import torch

from tritonops.bench.isolation import OUT_OF_TIME, Task, Workers


def steps(trouble):
    yield os.getpid()
    if trouble == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if trouble == "hang":
        time.sleep(600)
    if trouble == "memory":
        torch.empty(2**60, dtype=torch.uint8)
    if trouble == "error":
        raise KeyError("lost")


def task(trouble=None, **options):
    return Task(functools.partial(steps, trouble), **options)


def test_each_kind_of_trouble_loses_one_task_and_keeps_what_it_had_yielded():
    with Workers(1) as workers:
        outcomes = list(workers.run([task("crash"), task("memory"), task("error"), task(), task("hang", seconds=1)]))
        (late,) = workers.run([task("hang"), task()], deadline=time.monotonic() + 0.5)
    assert [outcome.failure for outcome in outcomes] == [
        "its process died: Killed",
        "out of memory",
        "KeyError: 'lost'",
        None,
        "it was stopped after 1 s",
    ]
    crashed, *others = (outcome.value for outcome in outcomes)
    assert len(set(others)) == 1 and crashed not in others and os.getpid() not in others
    assert late.failure == OUT_OF_TIME

"""`python -m benchmarks.inductor [MODEL...]`: count torch.compile on the suite's models, and rewrite their rows."""

from __future__ import annotations

import argparse
import codecs
import csv
import functools
import itertools

import torch

from benchmarks.inductor import COUNTS, recorded
from benchmarks.inductor.lowering import count_model
from benchmarks.models import MODELS, STEPS
from tritonops.bench.isolation import Task, Workers
from tritonops.runtime.files import replacing


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"by default all: {', '.join(MODELS)}")
    names = parser.parse_args().models or list(MODELS)
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"unknown model {unknown[0]!r}; the models are {', '.join(MODELS)}")
    rows, failures = recorded(), 0
    for name, step in itertools.product(names, STEPS):
        with Workers(1) as worker:  # A card that is not there leaves state behind in its process.
            (outcome,) = worker.run([Task(functools.partial(count_model, name, step))])
        print(f"{name}, {step}: {outcome.failure or outcome.value}")
        failures += bool(outcome.failure)
        if not outcome.failure:
            version = torch.__version__.partition("+")[0]
            rows[name, step] = {"model": name, "step": step, "torch": version} | outcome.value
            _write([rows[key] for key in itertools.product(MODELS, STEPS) if key in rows])
    return bool(failures)


def _write(rows: list[dict[str, str]]) -> None:
    with replacing(COUNTS) as file:
        writer = csv.DictWriter(codecs.getwriter("utf-8")(file), rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    raise SystemExit(main())

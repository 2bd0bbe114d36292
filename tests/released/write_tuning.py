"""Wrote `files/COMMIT/tuning.json`: copy this folder into a checkout of that commit, and run this module there.

The results beside it in `files/95d5b62/` are that commit's `tritonops bench files/untrained.onnx --dtype fp32`, with
`--no-gates` and with `--rehearse`.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch

import tritonops
from tests.released import programs


def work():
    """Calls with every kind of epilogue that has a size class of its own. Their tensors have no values."""
    programs.tuned_work()
    x, weight = (torch.empty(shape).half().movedim(-1, 1) for shape in ((32, 28, 28, 128), (128, 3, 3, 128)))
    for epilogue in ({"activation": "relu"}, {"activation": "gelu"}, {"residual": x}, {"return_stats": True}):
        tritonops.conv(x, weight, padding=1, **epilogue)


def main(commit):
    from tritonops.kernels.gemm import tuner
    from tritonops.runtime import targets, tuning_cache

    def keep_the_last(problem):
        winner = (getattr(tuner, "tuning_candidates", None) or tuner.entrants)(problem.simplified)[-1]
        tuning_cache.keep(target, problem.size_class, winner)
        return problem.plan_for(winner)

    target = targets.TARGETS["sm_90"]
    with tempfile.TemporaryDirectory() as os.environ["TRITONOPS_CACHE_DIR"]:
        with tuner.planning_by(keep_the_last), tritonops.dry_run("sm_90", compile=False):
            work()
        path = Path(__file__).with_name("files") / commit / "tuning.json"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(tuning_cache.path_for(target).read_bytes())


if __name__ == "__main__":
    main(sys.argv[1])

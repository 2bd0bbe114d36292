"""Each way to install the package gives a working one, away from the checkout."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def run(*command, cwd, **options):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the files that the build reads, so that nothing is built in the checkout."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("tritonops", "autograd", "onnx_import"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", "--quiet", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "All", cwd=folder)
    return folder


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_it_installs_and_runs_the_demo(form, source, tmp_path):
    requirement, site = f"git+{source.as_uri()}", tmp_path / "site"
    if form != "git":
        build = f"from setuptools import build_meta; build_meta.build_{form}({str(tmp_path)!r})"
        run(sys.executable, "-c", build, cwd=source)
        (requirement,) = tmp_path.glob("tritonops-*")
    options = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--target", site
    run(sys.executable, "-m", "pip", "install", *options, requirement, cwd=tmp_path)

    (package,) = metadata.distributions(path=[str(site)])
    assert {path.name for path in site.iterdir()} == {"bin", "tritonops", f"tritonops-{package.version}.dist-info"}
    assert {point.name for point in package.entry_points.select(group="torch_dynamo_backends")} == {"tritonops"}
    assert not any(path.is_symlink() for path in site.rglob("*"))
    for folder, name in (
        ("tritonops", "tritonops"),
        ("autograd", "tritonops/autograd"),
        ("onnx_import", "tritonops/onnx_import"),
    ):
        for file in (source / folder).rglob("*.*"):  # py.typed and the data too
            assert (site / name / file.relative_to(source / folder)).exists(), file
    assert (site / "tritonops/py.typed").exists()

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    script = (
        "import runpy, tritonops\n"
        f"assert tritonops.__version__ == {package.version!r} and tritonops.__file__.startswith({str(site)!r})\n"
        f"runpy.run_path({str(site / 'bin/tritonops')!r}, run_name='__main__')"
    )
    assert "What ran: Triton kernels" in run(sys.executable, "-c", script, "demo", **outside)
    if form == "wheel":  # here, because pip has written the bytecode; the best of three, on a shared machine
        script = "from time import process_time as t; import torch, triton; s = t(); import tritonops; print(t() - s)"
        assert any(float(run(sys.executable, "-c", script, **outside)) < 0.5 for _ in range(3))

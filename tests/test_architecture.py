"""Imports run one way, and importing the package stays light."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import torch

import tritonops

ROOT = Path(__file__).parent.parent
LAYERS = [
    {"errors", "_torch"},
    {"geometry"},
    {"runtime"},
    {"offline", "kernels"},
    {"codegen", "replay"},
    {"reference"},
    {"autograd"},
    {"nn"},
    {"fusion"},
    {"onnx_import"},
    {"bench", "standalone"},
    {"cli"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def imports_of(part):
    top = ROOT / "tritonops" / part
    for path in top.resolve().rglob("*.py") if top.is_dir() else [top.with_suffix(".py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_run_one_way():
    wrong = []
    for part, level in LEVEL.items():
        for path, name in imports_of(part):
            package, inner, *_ = [*name.split("."), ""]
            upward = package == "tritonops" and LEVEL.get(inner, LEVEL["autograd"]) > level
            if upward or (package == "triton" and part not in ("runtime", "offline", "kernels", "codegen", "replay")):
                wrong.append(f"{path.name} imports {name}")
    assert not wrong


def test_private_names_of_pytorch_are_reached_through_one_package():
    found = []
    for top in ("tritonops", "autograd", "onnx_import"):
        for path in [path for path in (ROOT / top).rglob("*.py") if "_torch" not in path.parts]:
            for node in ast.walk(ast.parse(path.read_text())):
                text = ast.unparse(node) if isinstance(node, (ast.Attribute, ast.Import, ast.ImportFrom)) else ""
                # A subclass may use the protected members of its own base class.
                if re.match(r"(from |import )?torch\b(?!\.nn\.[A-Z])[\w., ]*[. ]_[a-zA-Z]", text):
                    found.append(f"{path.name}: {text}")
    assert not found


def test_importing_needs_neither_onnx_nor_dynamo_nor_cuda():
    script = (
        "import sys, torch, tritonops\n"
        "assert not {'onnx', 'onnx_ir', 'sympy', 'torch._dynamo'} & set(sys.modules)\n"
        "assert not {'triton.runtime.interpreter', 'tritonops.offline.compiler'} & set(sys.modules)\n"
        "assert not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_the_public_names_exist():
    assert all(hasattr(tritonops, name) for name in tritonops.__all__)
    assert all(
        issubclass(getattr(tritonops.autograd, name), torch.autograd.Function) for name in tritonops.autograd.__all__
    )

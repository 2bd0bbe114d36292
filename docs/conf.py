"""Sphinx's settings. Build the manual with `make docs`."""

import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCS.parent))  # document this checkout, whichever one is installed

import tritonops  # noqa: E402

project = "tritonops"
release = tritonops.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 4

default_role = "literal"  # docstrings put code in single backticks, as Markdown does
autodoc_inherit_docstrings = False  # or PyTorch's text would stand in for a missing one of ours
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the annotations use private aliases, so `Args:` says in words what is accepted
napoleon_use_param = False  # keeps parameters that share a line together
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

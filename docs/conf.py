"""Sphinx's settings. Build the manual with `make docs`."""

import re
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


def list_other_ops(app, page, source):
    """Add a section to the API reference for the public functions that it does not list yet."""
    others = [name for name in tritonops.__all__ if not re.search(rf":: (tritonops\.)?{name}\b", source[0])]
    if page == "reference" and others:
        section = "Other ops\n---------\n\n" + "".join(f".. autofunction:: {name}\n" for name in others)
        source[0] = source[0].replace("\nErrors\n", f"\n{section}\nErrors\n")


def setup(app):
    app.connect("source-read", list_other_ops)

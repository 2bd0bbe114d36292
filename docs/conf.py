"""Sphinx's settings. Build the manual with `python -m sphinx -W --keep-going docs build/docs`."""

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


def _glob_guides(app, docname, source):
    """Add the guides to the index if there are any. Sphinx warns of a glob that matches nothing."""
    if docname == "index" and any(DOCS.glob("guides/*.md")):
        source[0] += "\n```{toctree}\n:caption: Guides\n:glob:\n:maxdepth: 1\n\nguides/*\n```\n"


def _unlink_outside(app, doctree):
    """Keep only the text of a link that leaves docs/ and that Sphinx cannot offer as a download, such as a folder."""
    from docutils import nodes
    from sphinx import addnodes

    page = Path(app.env.doc2path(app.env.docname))
    for link in list(doctree.findall(addnodes.pending_xref)):
        if link["reftype"] == "myst":
            written = link["reftarget"].partition("#")[0]
            paths = [DOCS / f"{written}.md"] if link["refdomain"] == "doc" else [page.parent / written]
            if any(path.exists() and not path.resolve().is_relative_to(DOCS) for path in paths):
                link.replace_self(nodes.inline("", "", *link.children))


def setup(app):
    app.connect("source-read", _glob_guides)
    app.connect("doctree-read", _unlink_outside)

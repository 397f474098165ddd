"""Sphinx's settings. Build with ``make docs``, which needs no network."""

import inspect
import re
from typing import Any

from docutils.nodes import Node
from numpydoc.docscrape import NumpyDocString, Parameter
from sphinx.util.docutils import SphinxDirective

import imgnorm

project = "imgnorm"
author = copyright = "The imgnorm developers"
release = imgnorm.__version__

extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc"]
exclude_patterns = ["_build"]
myst_enable_extensions = ["deflist"]
myst_heading_anchors = 3
smartquotes = False  # they would curl the quotes of default="NCHW"

autodoc_typehints = "none"  # the docstrings give the types
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False  # or a module's methods would show torch's own text
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"imgnorm {release}"
html_copy_source = False
html_static_path = ["_static"]
html_css_files = ["wide.css"]


def parameters_of(cls: type) -> list[Any]:
    """Return the entries of a docstring's Parameters section, each with a name, type and text."""
    return NumpyDocString(inspect.getdoc(cls))["Parameters"]


# Each docstring repeats these, so that help() is complete. The site shows them once.
SHARED_PARAMETERS = [
    entry
    for entry in parameters_of(imgnorm.ZNormalizer)
    if entry in parameters_of(imgnorm.MinMaxNormalizer)
]


class SharedParameters(SphinxDirective):
    """List the shared parameters, as a Markdown definition list."""

    def run(self) -> list[Node]:
        entries = []
        for name, kind, description in SHARED_PARAMETERS:
            entries.append(f"**{name}** : *{kind}*\n: {' '.join(description)}")
        return self.parse_text_to_nodes("\n\n".join(entries))


def link_shared_parameters(
    app: Any, what: str, name: str, obj: Any, options: Any, lines: list[str]
) -> None:
    """Replace the shared parameters in a class's docstring with one entry that links to them."""
    if what != "class":
        return
    docstring = NumpyDocString("\n".join(lines))
    shared = [entry.name for entry in docstring["Parameters"] if entry in SHARED_PARAMETERS]
    if not shared:
        return
    own = [entry for entry in docstring["Parameters"] if entry not in SHARED_PARAMETERS]
    link = Parameter(", ".join(shared), "", ["See :ref:`shared-parameters`."])
    docstring["Parameters"] = [*own, link]
    lines[:] = str(docstring).splitlines()


def skip_routing_methods(app: Any, what: str, name: str, *details: Any) -> bool | None:
    """Skip the methods that scikit-learn adds to each class, with links into its own docs."""
    return True if re.fullmatch(r"set_\w+_request|get_metadata_routing", name) else None


def setup(app: Any) -> None:
    app.add_directive("shared-parameters", SharedParameters)
    # This must run before numpydoc, whose priority is the default of 500.
    app.connect("autodoc-process-docstring", link_shared_parameters, priority=400)
    app.connect("autodoc-skip-member", skip_routing_methods)

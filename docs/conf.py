"""Sphinx's settings. Build with ``make docs``, which needs no network."""

import re
from typing import Any

import imgnorm

project = "imgnorm"
author = copyright = "The imgnorm developers"
release = imgnorm.__version__

extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc"]
exclude_patterns = ["_build"]
myst_heading_anchors = 3
smartquotes = False  # they would curl the quotes of default="NCHW"

autodoc_typehints = "none"  # the docstrings give the types
autodoc_default_options = {
    "members": True,
    # Methods come from imgnorm's private bases, but not from those of other libraries.
    "inherited-members": "BaseEstimator, TransformerMixin, Module, Sequence, BaseException, tuple",
}
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"imgnorm {release}"
html_copy_source = False
html_static_path = ["_static"]
html_css_files = ["wide.css"]


def skip_routing_methods(app: Any, what: str, name: str, *details: Any) -> bool | None:
    """scikit-learn adds these to each class, with links into its own documentation."""
    return True if re.fullmatch(r"set_\w+_request|get_metadata_routing", name) else None


def setup(app: Any) -> None:
    app.connect("autodoc-skip-member", skip_routing_methods)

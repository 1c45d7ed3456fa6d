"""Sphinx's settings. The site is the Markdown pages here and the package's docstrings."""

import inspect
import sys
from pathlib import Path
from typing import Any

from sphinx.ext.autodoc._dynamic._mock import MockFinder, _MockObject

sys.path.insert(0, str(Path(__file__).parents[1]))

import fastemb

project, release = "fastemb", fastemb.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title = "furo", "fastemb"
html_show_copyright = html_copy_source = False
myst_heading_anchors = 3

default_role = "py:obj"  # a name in single backticks is a link where the reference has it
add_module_names = False
toc_object_entries_show_parents = "hide"
napoleon_google_docstring = napoleon_use_rtype = napoleon_use_param = False
napoleon_use_ivar = True
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give the types in plainer words
autodoc_inherit_docstrings = False

# The site needs no framework. autodoc_mock_imports would hold only for part of the build, and its
# mocks lack two things that the package asks of the real ones.
_MOCKED = ["jax", "keras", "ray", "tensorflow", "torch", "torchrec", "fastemb.keras._backends"]
sys.meta_path.insert(0, MockFinder(_MOCKED))
_MockObject.__or__ = _MockObject.__ror__ = lambda self, other: Any  # as in ``Tensor | None``
_MockObject.__setitem__ = lambda self, key, value: None  # JAX's registries

_HANDED_OUT = {"Block", "DistributedCollection", "DistributedTable", "EmbeddingTable"}


def _hide_private_constructors(app: Any, what: str, name: str, value: Any, *_: Any) -> Any:
    return ("", None) if inspect.isclass(value) and value.__name__ in _HANDED_OUT else None


def setup(app: Any) -> None:
    app.connect("autodoc-process-signature", _hide_private_constructors)

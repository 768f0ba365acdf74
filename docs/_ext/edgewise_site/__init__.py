"""The Sphinx extension that makes the site build a test."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sphinx.application import Sphinx
    from sphinx.util.typing import ExtensionMetadata


def setup(app: Sphinx) -> ExtensionMetadata:
    # Every kernel imports this package, and should not pay for importing Sphinx.
    from edgewise_site import examples, guides, mathml, unexecuted, verification

    app.add_config_value("edgewise_device", "cpu", "env")
    app.add_config_value("edgewise_only", "", "env")
    for part in (verification, guides, examples, unexecuted, mathml):
        part.setup(app)
    # JAX hangs in a worker that was forked after the gallery used it.
    app.parallel = 1
    return {"parallel_read_safe": False, "parallel_write_safe": False}

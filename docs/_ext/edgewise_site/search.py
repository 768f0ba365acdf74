"""Gives the search page the site's errors and symptoms, which it puts above Sphinx's results."""

import json

from docutils import nodes
from sphinx.application import Sphinx

from edgewise_site import error_search, symptom_search

SCRIPTS = ("error-search.js", "symptom-search.js", "search-page.js")


def setup(app: Sphinx) -> None:
    # Sphinx writes the search page last, and every page in every build.
    index: dict[str, list[dict[str, str]]] = {"messages": [], "wordings": [], "symptoms": []}

    def collect(app: Sphinx, doctree: nodes.document, name: str) -> None:
        index["messages"] += error_search.messages(app, doctree, name)
        index["wordings"] += error_search.wordings(app, doctree, name)
        index["symptoms"] += symptom_search.cards(app, doctree, name)

    def add_index(app: Sphinx, name: str, *context: object) -> None:
        if name != "search":
            return
        # A message must not be able to close the script element.
        body = json.dumps(index).replace("<", r"\u003c")
        app.add_js_file(None, body=body, type="application/json", id="search-answers")
        for script in SCRIPTS:
            app.add_js_file(script, loading_method="defer")

    app.add_css_file("search.css")
    app.add_js_file("search-form.js", loading_method="defer")
    app.connect("builder-inited", _no_search_of_one_page)
    # After the claims have their anchors.
    app.connect("doctree-resolved", collect, priority=600)
    app.connect("html-page-context", add_index)


def _no_search_of_one_page(app: Sphinx) -> None:
    """Sphinx would warn that the index is incomplete."""
    if app.config.edgewise_only:
        app.builder.search = False  # type: ignore[attr-defined]

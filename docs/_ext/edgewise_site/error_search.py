"""Gives the search page the error messages that the pages provoke, for ``error-search.js``."""

import json

from sphinx.application import Sphinx

from edgewise_site import verification


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", _no_search_of_one_page)
    app.connect("html-page-context", _add_messages)


def _no_search_of_one_page(app: Sphinx) -> None:
    """Sphinx would warn that the index is incomplete."""
    if app.config.edgewise_only:
        app.builder.search = False  # type: ignore[attr-defined]


def _add_messages(app: Sphinx, name: str, *context: object) -> None:
    if name != "search":
        return
    messages = [
        {
            "message": claim["quote"],
            "title": app.env.titles[claim["page"]].astext(),
            "address": f"{app.builder.get_target_uri(claim['page'])}#{claim['id'].split('#')[1]}",
        }
        for claim in verification.runs()[0]["claims"]
        if claim["quote"]
    ]
    # A message must not be able to close the script element.
    body = json.dumps(messages).replace("<", r"\u003c")
    app.add_js_file(None, body=body, type="application/json", id="error-messages")
    app.add_js_file("error-search.js", loading_method="defer")

"""Finds the front page's cards, for ``symptom-search.js``."""

from collections.abc import Iterator

from docutils import nodes
from sphinx.application import Sphinx


def cards(app: Sphinx, doctree: nodes.document, name: str) -> Iterator[dict[str, str]]:
    """The title, text and address of each card that is a link, if `name` is the front page."""
    if name != app.config.root_doc:
        return
    for card in _of_class(doctree, "sd-card"):
        for link in _of_class(card, "sd-stretched-link"):
            yield {
                "title": " ".join(node.astext() for node in _of_class(card, "sd-card-title")),
                "text": " ".join(node.astext() for node in _of_class(card, "sd-card-text")),
                "address": link["refuri"],
            }


def _of_class(root: nodes.Element, name: str) -> Iterator[nodes.Element]:
    return (node for node in root.findall(nodes.Element) if name in node["classes"])

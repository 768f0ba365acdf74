"""What the extension gives the search page."""

import json

import pytest
from bs4 import BeautifulSoup


def cell(message):
    code = f"with raises(ValueError, '.'):\n    raise ValueError({message!r})"
    return f"```{{code-cell}}\nfrom edgewise import raises\n{code}\n```"


GUIDE = f"""
## Near

A short opening.

Introduces the first.

{cell("the first")}

Introduces the second and the third.

{cell("the second")}

{cell("the third </script>")}

## Far

{"A long opening. " * 50}

Introduces the fourth.

{cell("the fourth")}

## Bare

{cell("the fifth")}

{cell("f() got an unexpected keyword argument 'x'")}
"""
ERRORS = """
# Errors

## Subject

{.wordings}
| Message | Explained in | Seen in |
|---|---|---|
| `the fourth`, `the 4th` | [Far `away`](../guides/guide.md#far) | [report](https://example.org) |

### key … words

Not `this`.

{.wordings}
Also `other words`.
"""
FRONT = """
# Site

:::{card} My `sum` is off
:link: guides/guide
:link-type: doc
Count in an integer.
:::

```{toctree}
:glob:

guides/*
reference/*
gallery/index
```
"""


@pytest.fixture(scope="module")
def build(shared_site):
    shared_site.guide("guide", GUIDE)
    shared_site.write("docs/reference/errors.md", ERRORS)
    shared_site.write("docs/index.md", FRONT)
    build = shared_site.sphinx()
    assert build.status == 0, build.log
    return build


def parsed(build, name):
    return BeautifulSoup((build.site / name).read_bytes(), "html.parser")


@pytest.fixture(scope="module")
def index(build):
    return json.loads(parsed(build, "search.html").select_one("#search-answers").string)


def test_a_message_leads_to_its_prose_or_a_heading_near_it_unless_it_is_pythons(build, index):
    def landing(address):
        name, anchor = address.split("#")
        target = parsed(build, name).find(id=anchor)
        return (target.h2 or target).text.removesuffix("#")

    assert {message["text"]: landing(message["address"]) for message in index["messages"]} == {
        "the first": "Near",
        "the second": "Introduces the second and the third.",
        "the third </script>": "Introduces the second and the third.",
        "the fourth": "Introduces the fourth.",
        "the fifth": "Bare",
    }


def test_the_page_of_errors_lists_wordings_in_headings_tables_and_marked_paragraphs(index):
    assert {wording["text"]: wording["address"] for wording in index["wordings"]} == {
        "the fourth": "guides/guide.html#far",
        "the 4th": "guides/guide.html#far",
        "key … words": "reference/errors.html#key-words",
        "other words": "reference/errors.html#key-words",
    }


def test_a_card_on_the_front_page_is_a_symptom(index):
    assert index["symptoms"] == [
        {"title": "My sum is off", "text": "Count in an integer.", "address": "guides/guide.html"}
    ]

"""What the extension gives the search page."""

import json
import tomllib
from pathlib import Path

import pytest

from tests.docs.conftest import cell

DOCS = Path(__file__).parents[2] / "docs"


def raising(message):
    code = f"with raises(ValueError, '.'):\n    raise ValueError({message!r})"
    return cell(f"from edgewise import raises\n{code}")


GUIDE = f"""
## Near

A short opening.

Introduces the first.

{raising("the first")}

Introduces the second and the third.

{raising("the second")}

{raising("the third </script>")}

## Far

{"A long opening. " * 50}

Introduces the fourth.

{raising("the fourth")}

## Bare

{raising("the fifth")}

{raising("f() got an unexpected keyword argument 'x'")}

## Claim

| one | two |
|---|---|

```{{code-cell}}
:tags: [remove-input]
from edgewise import claim
secret = 2
claim("It is even.", secret % 2 == 0)
```

### Inner

```{{code-cell}}
print("shown")
```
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

## Totals

::::{grid} 1
:class-container: symptoms

:::{grid-item-card} My `<sum>` is off
:link: guides/guide
:link-type: doc
Count in an integer.
:::
::::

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
    shared_site.write("docs/search.toml", '[names]\n"guides/guide" = ["wrong total"]')
    build = shared_site.sphinx()
    assert build.status == 0, build.log
    return build


@pytest.fixture(scope="module")
def index(build):
    script = (build.site / "search-index.js").read_text()
    return json.loads(script.partition(" = ")[2].rstrip(";\n"))


@pytest.fixture(scope="module")
def guide(index):
    return next(page for page in index["pages"] if page["address"] == "guides/guide.html")


def test_a_message_leads_to_its_prose_or_a_heading_near_it_unless_it_is_pythons(build, index):
    def landing(address):
        name, anchor = address.split(".html#")
        target = build.page(name).find(id=anchor)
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


def test_a_guide_has_the_words_of_its_card_and_its_other_names(guide):
    assert guide["names"] == ["My <sum> is off", "wrong total"]
    assert guide["summary"] == "Count in an integer."


def test_a_section_has_the_text_that_it_shows_and_no_other(guide):
    top, *_, outer, inner = guide["sections"]
    assert top == {"anchor": "guide", "heading": "guide", "prose": "", "code": ""}
    assert (outer["heading"], outer["prose"], outer["code"]) == ("Claim", "one two It is even.", "")
    assert (inner["anchor"], inner["prose"], inner["code"]) == ("inner", "", 'print("shown") shown')


def test_the_search_page_offers_the_symptoms(build):
    links = build.page("search").select("#all-symptoms a")
    assert [(a.text, a["href"]) for a in links] == [("My <sum> is off", "guides/guide.html")]


@pytest.mark.parametrize("name", ["index", "search"])
def test_a_page_loads_no_script_that_is_missing(build, name):
    page = build.page(name)
    scripts = [tag["src"].partition("?")[0] for tag in page.select("script[src]")]
    assert [script for script in scripts if not (build.site / script).exists()] == []
    assert ("search-index.js" in scripts) == (name == "search")
    assert page.select_one("meta[name='docsearch:language']"), "the rest of the head is kept"


def test_every_real_guide_has_other_names_and_no_page_that_has_them_is_gone():
    names = tomllib.loads((DOCS / "search.toml").read_text(encoding="utf-8"))["names"]
    guides = {f"guides/{path.stem}" for path in DOCS.glob("guides/*.md")} - {"guides/index"}
    assert [guide for guide in guides if len(names.get(guide, [])) < 5] == []
    assert [name for name in names if not (DOCS / f"{name}.md").exists()] == []

"""The search for an error message, as a reader pastes it."""

import json
import re
import traceback
import warnings
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tests.reader.built_site import DESKTOP, PHONE, SITE, parsed
from tests.reader.faults import ERRORS, EXPLAINED, QUOTED, TYPED, UNRELATED, UNRELATED_TEXTS
from tests.reader.searching import EXPLANATIONS, RESULTS, addresses

INDEX = json.loads((SITE / "search-index.js").read_text().partition(" = ")[2].rstrip(";\n"))
# Shorter ones are the texts of the pages' own assertions.
MESSAGES = [m for m in INDEX["messages"] if len(re.findall("[a-z]+", m["text"])) > 5]
ERROR_CASES = [
    pytest.param(provoke, *place, id=f"{place[1]} {number}")
    for place, programs in EXPLAINED.items()
    for number, provoke in enumerate(programs)
]


def pastes(provoke):
    """The whole traceback, the exception with its class, and the message alone."""
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "Explicitly requested|The .grad attribute|Using a target")
        with pytest.raises(Exception) as caught:  # noqa: PT011
            provoke()
    return ["".join(traceback.format_exception(caught.value)), caught.exconly(), str(caught.value)]


def is_place(address, name, words):
    """Whether `address` is the place that a key of EXPLAINED describes."""
    file, _, anchor = address.partition("#")
    if file != f"{name}.html" or not anchor:
        return False
    if name == ERRORS:
        heading = next(h3 for h3 in parsed(file).select("h3") if h3.text.startswith(words))
        return anchor == heading.parent["id"]
    target = parsed(file).find(id=anchor)
    section = target if target.name == "section" else target.find_parent("section")
    return any(words in quote.text for quote in section.select("samp"))


def assert_first(page, name, words):
    first, *_ = addresses(page)
    assert is_place(first, name, words), addresses(page)


@pytest.mark.sweep("form")
@pytest.mark.parametrize("form", range(3), ids=["traceback", "exception", "message"])
@pytest.mark.parametrize(("provoke", "name", "heading"), ERROR_CASES)
def test_a_pasted_error_finds_its_explanation_first(search, provoke, name, heading, form):
    assert_first(search(pastes(provoke)[form]), name, heading)


@pytest.mark.parametrize(("text", "heading"), QUOTED.items(), ids=range(len(QUOTED)))
def test_the_words_of_a_gpu_or_an_older_release_find_it_too(search, text, heading):
    assert_first(search(text), ERRORS, heading)


def test_every_listed_error_is_tried_here():
    tried = [*EXPLAINED, *((ERRORS, heading) for heading in QUOTED.values())]
    for wording in INDEX["wordings"]:
        assert any(is_place(wording["section"], *place) for place in tried), wording


@pytest.mark.sweep("message", keep=12)
@pytest.mark.parametrize("message", MESSAGES, ids=range(len(MESSAGES)))
def test_a_message_that_a_page_quotes_finds_that_page(search, message):
    found = search(message["text"]).locator(EXPLANATIONS).all()
    pages = [hit.get_attribute("href").partition("#")[0] for hit in found]
    assert message["address"].partition("#")[0] in pages


def test_the_table_of_errors_leads_to_sections_that_provoke_them():
    provoking = {message["section"] for message in INDEX["messages"]}
    in_guides = {w["section"] for w in INDEX["wordings"] if not w["section"].startswith(ERRORS)}
    assert in_guides
    assert in_guides <= provoking


@pytest.mark.sweep("viewport")
@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_every_hit_lands_on_prose_that_is_in_view(visit, viewport):
    hits = sorted({entry["address"] for entry in INDEX["messages"] + INDEX["wordings"]})
    for number, address in enumerate(hits):
        name, _, anchor = address.partition(".html")
        # A new query makes the browser load the page again, where it would otherwise only scroll.
        page = visit(name, viewport, suffix=f"?{number}{anchor}")
        expect(page.locator("section:target > :is(h1, h2, h3), p:target")).to_be_in_viewport()
        prose = page.locator("section:target > p:not(.page-links), p:target")
        expect(prose.first).to_be_in_viewport()


def test_a_long_traceback_goes_from_any_page_to_its_explanation(visit):
    whole, *_ = pastes(EXPLAINED[ERRORS, "Trying to backward"][0])
    frames = '  File "/site-packages/trainer.py", line 12, in step ' * 1000
    page = visit("index")
    page.get_by_role("button", name="Search").first.click()
    page.locator("dialog input[type=search]").fill(frames + whole.replace("\n", " ") + frames)
    page.keyboard.press("Enter")
    expect(page.locator(".search-summary")).not_to_be_empty()
    assert len(page.url) < 8000, "hosts refuse a longer address"
    page.locator(RESULTS).first.click()
    expect(page.locator(":target > h3")).to_contain_text("Trying to backward")
    page.wait_for_load_state()
    expect(page.locator("span.highlighted")).to_have_count(0)


@pytest.mark.parametrize(("text", "heading"), TYPED.items())
def test_a_link_to_a_search_for_part_of_a_message_finds_it(visit, text, heading):
    assert_first(visit("search", suffix=f"?{urlencode({'q': text})}"), ERRORS, heading)


@pytest.mark.sweep("provoke", keep=12)
@pytest.mark.parametrize("provoke", UNRELATED, ids=range(len(UNRELATED)))
def test_an_unrelated_error_matches_nothing(search, provoke):
    whole, with_class, message = pastes(provoke)
    # A KeyError's message is one word, and rightly searched for as such.
    for text in [whole, with_class, *[message] * (" " in message)]:
        assert search(text).locator(EXPLANATIONS).all_inner_texts() == [], text
    expect(search(with_class).get_by_role("status")).to_have_text("No page explains this error.")


@pytest.mark.parametrize("text", UNRELATED_TEXTS, ids=range(len(UNRELATED_TEXTS)))
def test_an_unrelated_error_from_elsewhere_matches_nothing(search, text):
    assert search(text).locator(EXPLANATIONS).all_inner_texts() == []

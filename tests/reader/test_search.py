"""The search: for an error as a reader pastes it, and for a symptom in plain words."""

import json
import traceback
import warnings
from urllib.parse import urlencode

import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import expect

from tests.reader.built_site import DESKTOP, PHONE, SITE
from tests.reader.faults import ERRORS, EXPLAINED, QUOTED, UNRELATED, UNRELATED_TEXTS

ANSWERS = "#error-matches a, #symptom-matches a"
RESULTS = f"{ANSWERS}, #search-results a"


def parsed(name):
    return BeautifulSoup((SITE / name).read_bytes(), "html.parser")


INDEX = json.loads(parsed("search.html").select_one("#search-answers").string)
CARDS = [
    (card.a["href"], card.select_one(".sd-card-title").text.strip(), card.p.text)
    for card in parsed("index.html").select(".sd-card")
]
FAULTS = [
    pytest.param(provoke, *place, id=f"{place[1]} {number}")
    for place, programs in EXPLAINED.items()
    for number, provoke in enumerate(programs)
]


def pastes(provoke):
    """The whole traceback, the exception with its class, and the message alone."""
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "Explicitly requested|The .grad attribute")
        with pytest.raises(Exception) as caught:  # noqa: PT011
            provoke()
    return ["".join(traceback.format_exception(caught.value)), caught.exconly(), str(caught.value)]


def search(page, text):
    """Types into the field of the search page, and waits for all of the results."""
    field = page.locator(".bd-search-container input[type=search]")
    field.fill(text.replace("\n", " "))
    with page.expect_navigation():
        field.press("Enter")
    expect(page.locator(".search-summary")).not_to_be_empty()
    return page


def heading_of(address):
    name, _, anchor = address.partition("#")
    target = parsed(name).find(id=anchor)
    section = target if target.name == "section" else target.find_parent("section")
    return name.removesuffix(".html"), section.find(["h1", "h2", "h3"]).text


def assert_first(page, name, heading):
    found, title = heading_of(page.locator(RESULTS).first.get_attribute("href"))
    assert (found, title[: len(heading)]) == (name, heading), page.url


@pytest.mark.sweep("form")
@pytest.mark.parametrize("form", range(3), ids=["traceback", "exception", "message"])
@pytest.mark.parametrize(("provoke", "name", "heading"), FAULTS)
def test_a_pasted_error_finds_its_explanation_first(search_page, provoke, name, heading, form):
    assert_first(search(search_page, pastes(provoke)[form]), name, heading)


@pytest.mark.parametrize(("text", "heading"), QUOTED.items(), ids=range(len(QUOTED)))
def test_the_words_of_a_gpu_or_an_older_release_find_it_too(search_page, text, heading):
    assert_first(search(search_page, text), ERRORS, heading)


def test_every_listed_error_is_tried_here():
    tried = [*EXPLAINED, *((ERRORS, heading) for heading in QUOTED.values())]
    for wording in INDEX["wordings"]:
        name, title = heading_of(wording["section"])
        assert any(name == page and title.startswith(start) for page, start in tried), wording


def test_the_table_of_errors_leads_to_sections_that_provoke_them():
    provoking = {message["section"] for message in INDEX["messages"]}
    in_guides = {w["section"] for w in INDEX["wordings"] if not w["section"].startswith(ERRORS)}
    assert in_guides
    assert in_guides <= provoking


@pytest.mark.sweep("viewport")
@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_every_hit_lands_on_prose_that_is_in_view(visit, base_url, viewport):
    page = visit("index", viewport)
    for address in sorted({entry["address"] for entry in INDEX["messages"] + INDEX["wordings"]}):
        page.goto("about:blank")
        page.goto(base_url + address)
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


@pytest.mark.parametrize("text", ["leaf variable that requires", "unscale FP16 gradients"])
def test_a_link_to_a_search_for_part_of_a_message_finds_it(visit, base_url, text):
    page = visit("index")
    page.goto(f"{base_url}search.html?{urlencode({'q': text})}")
    expect(page.locator(RESULTS).first).to_contain_text(text, ignore_case=True)


@pytest.mark.sweep("provoke", keep=12)
@pytest.mark.parametrize("provoke", UNRELATED, ids=range(len(UNRELATED)))
def test_an_unrelated_error_matches_nothing(search_page, provoke):
    whole, with_class, message = pastes(provoke)
    # A KeyError's message is one word, and rightly searched for as such.
    for text in [whole, with_class, *[message] * (" " in message)]:
        assert search(search_page, text).locator(ANSWERS).all_inner_texts() == [], text


@pytest.mark.parametrize("text", UNRELATED_TEXTS, ids=range(len(UNRELATED_TEXTS)))
def test_an_unrelated_error_from_elsewhere_matches_nothing(search_page, text):
    assert search(search_page, text).locator(ANSWERS).all_inner_texts() == []


@pytest.mark.sweep("form", keep=2)
@pytest.mark.parametrize("form", ["{title}", "{text}", "{title} {text}", "why {symptom}?"])
@pytest.mark.parametrize(("address", "title", "text"), CARDS, ids=[card[0] for card in CARDS])
def test_the_words_of_a_card_put_its_guide_first(search_page, address, title, text, form):
    words = form.format(title=title, text=text, symptom=title.lower().removeprefix("my "))
    first = search(search_page, words).locator(RESULTS).first
    assert first.get_attribute("href") == address, words


@pytest.mark.parametrize(
    ("words", "guide"),
    [
        ("loss is nan", "hunt-a-nan"),
        ("NaN loss", "hunt-a-nan"),
        ("pytorch loss becomes nan after a few steps", "hunt-a-nan"),
        ("optimizer nan", "tree-map-nan"),
        ("gradcheck failing", "check-a-gradient"),
        ("bfloat16 float32", "type-promotion"),
        ("bug goes away when printing", "debug-print"),
        ("weights not moving", "frozen-weights"),
        ("weights don\N{RIGHT SINGLE QUOTATION MARK}t update", "frozen-weights"),
        ("gradient is None", "frozen-weights"),
        ("ported numbers differ", "porting"),
        ("jax index out of range", "out-of-range"),
        ("TF32", "on-a-gpu"),
        ("torch.compile results differ from eager", "compiled-and-eager"),
        ("custom function pytorch", "torch-custom-function"),
        ("custom_vjp wrong", "jax-custom-derivatives"),
        ("clipped parameter", "kinks"),
        ("loss spike after resuming from checkpoint", "resume"),
        ("resume checkpoint", "resume"),
        ("same seed in workers", "random-numbers"),
        ("jax key reuse", "random-numbers"),
        ("eval mode batch norm", "evaluation"),
        ("dropout in eval mode", "evaluation"),
    ],
)
def test_a_symptom_in_other_words_puts_its_guide_first(search_page, words, guide):
    first = search(search_page, words).locator(RESULTS).first
    assert first.get_attribute("href") == f"guides/{guide}.html"


def test_other_words_are_left_to_the_search_of_the_whole_text(search_page):
    page = search(search_page, "layernorm epsilon")
    expect(page.locator(ANSWERS)).to_have_count(0)
    expect(page.locator("#search-results a[href*='guides/porting.html']").first).to_be_visible()

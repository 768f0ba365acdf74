"""The search for a symptom in plain words, and the page of results."""

import tomllib
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.reader.built_site import PHONE, parsed
from tests.reader.searching import RESULTS, addresses, submit_search

PHRASINGS = tomllib.loads(Path(__file__).with_name("phrasings.toml").read_text(encoding="utf-8"))
CARDS = [
    (card.a["href"], card.select_one(".sd-card-title").text.strip(), card.p.text)
    for card in parsed("index.html").select(".sd-card")
]


@pytest.mark.sweep("form", keep=2)
@pytest.mark.parametrize("form", ["{title}", "{text}", "{title} {text}", "why {symptom}?"])
@pytest.mark.parametrize(("address", "title", "text"), CARDS, ids=[card[0] for card in CARDS])
def test_the_words_of_a_card_put_its_guide_first(search, address, title, text, form):
    words = form.format(title=title, text=text, symptom=title.lower().removeprefix("my "))
    assert addresses(search(words))[0] == address, words


@pytest.mark.parametrize(
    ("words", "guide"),
    [
        ("loss is nan", "hunt-a-nan"),
        ("NaN loss", "hunt-a-nan"),
        ("pytorch loss becomes nan after a few steps", "hunt-a-nan"),
        ("optimizer nan", "tree-map-nan"),
        ("gradcheck failing", "check-a-gradient"),
        ("bfloat16 upcast to float32", "type-promotion"),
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
        ("loss increases after loading checkpoint", "resume"),
        ("batched generation different from single", "batches"),
        ("bf16 worse than fp32", "worse-in-bfloat16"),
        ("layernorm epsilon", "porting"),
        ("vLLM", "policy-ratio"),
        ("LoRA merge", "changed-model"),
        # An unknown word, a misspelled one, and an unfinished one.
        ("loss is nan with zxqformer", "hunt-a-nan"),
        ("gradient acumulation", "accumulation"),
        ("quantiza", "changed-model"),
    ],
)
def test_a_symptom_in_other_words_puts_its_guide_first(search, words, guide):
    assert addresses(search(words))[0] == f"guides/{guide}.html"


@pytest.mark.parametrize("group", PHRASINGS)
def test_nine_in_ten_titles_of_reports_find_their_guide_in_the_first_three(search, group):
    titles = [(title, guide) for guide, rows in PHRASINGS[group].items() for title, _ in rows]
    missed = [
        (title, guide, found)
        for title, guide in titles
        if f"guides/{guide}.html" not in (found := addresses(search(title))[:3])
    ]
    print(f"{group}: {len(titles) - len(missed)} of {len(titles)}", *missed, sep="\n")
    assert len(missed) <= len(titles) / 10


@pytest.mark.parametrize(
    "text",
    [
        "gradient acumulation",
        "RuntimeError: Missing key(s) in state_dict: module.fc",
        "RuntimeError: Trying to backward through the graph a second time" + " File a.py" * 99,
        "zxqv",
    ],
    ids=["words", "error", "longer than an address", "no result"],
)
def test_a_search_in_place_shows_what_a_submitted_one_does(search, visit, text):
    pages = search(text), submit_search(visit("search"), text)
    for part in ("#search-results", ".search-summary"):
        in_place, submitted = (page.locator(part).inner_html() for page in pages)
        assert in_place == submitted


def test_a_name_of_the_library_finds_its_entry_in_the_api(search):
    links = search("save_trace").locator("#search-results a")
    assert "reference/api.html#edgewise.save_trace" in [
        a.get_attribute("href") for a in links.all()
    ]


def test_no_result_offers_every_symptom(visit):
    page = submit_search(visit("search"), "zxqv wqzzk")
    expect(page.locator(RESULTS)).to_have_count(0)
    expect(page.get_by_role("status")).to_have_text("No page has any of these words.")
    links = page.locator("#all-symptoms a")
    expect(links.first).to_be_in_viewport()
    assert [a.get_attribute("href") for a in links.all()] == [address for address, *_ in CARDS]


@pytest.mark.parametrize("words", ["assert held on CPU checked", "download notebook", "loss nan"])
def test_an_excerpt_is_text_that_the_page_shows(search, visit, base_url, words):
    hits = search(words).locator("#page-matches li").all()
    assert hits
    page = visit("index")
    for hit in hits[:5]:
        page.goto(base_url + hit.locator(".hit").get_attribute("href"))
        shown = page.locator("article").inner_text()
        excerpt = hit.locator("p > span").inner_text().strip("… ")
        # The excerpt skips the code between two paragraphs, so its words are in order, with gaps.
        letters = iter(shown)
        assert all(letter in letters for letter in "".join(excerpt.split())), excerpt
        assert "Held on" not in excerpt


def test_a_query_stays_text(visit):
    text = '"><img src=x> <b>loss</b> [(*'
    page = submit_search(visit("search"), text)
    expect(page.locator(".bd-search-container input")).to_have_value(text)
    expect(page.locator(RESULTS).first).to_be_visible()
    expect(page.locator(".bd-search-container :is(img, b)")).to_have_count(0)


def test_the_results_fit_a_phone(visit):
    page = submit_search(
        visit("search", PHONE), "RuntimeError: Missing key(s) in state_dict: module.fc"
    )
    expect(page.locator(RESULTS).first).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

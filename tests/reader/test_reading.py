"""Every page, and the way to an answer from a symptom on the front page."""

import re
from functools import cache
from urllib.parse import unquote, urldefrag

import pytest
from playwright.sync_api import expect

from tests.reader.built_site import CLIPBOARD, DESKTOP, PAGES, PAGES_THAT_RAN, PHONE, SITE

# The lowest contrast of any text in the article against what lies behind it, as WCAG defines it.
LOWEST_CONTRAST = """() => {
  const channels = (color) => color.match(/[\\d.]+/g).map(Number);
  const luminance = (color) => channels(color).slice(0, 3)
    .map((v) => (v /= 255) <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4)
    .reduce((sum, v, i) => sum + v * [0.2126, 0.7152, 0.0722][i], 0);
  const behind = (node) => {
    const color = getComputedStyle(node).backgroundColor;
    return (channels(color)[3] ?? 1) > 0.5 ? color : behind(node.parentElement);
  };
  return [...document.querySelectorAll("article *")]
    .filter((node) => node.checkVisibility({ visibilityProperty: true, opacityProperty: true }))
    .filter((node) => [...node.childNodes].some((c) => c.nodeType == 3 && c.data.trim()))
    .map((node) => {
      const pair = [getComputedStyle(node).color, behind(node)].map((c) => luminance(c) + 0.05);
      return [Math.max(...pair) / Math.min(...pair), node.outerHTML.slice(0, 200)];
    })
    .sort((a, b) => a[0] - b[0])[0] ?? [21, ""];
}"""
# What is wider than the screen, or scrolls within itself.
OVERFLOWING = """all => all
  .filter((node) => node.scrollWidth > node.clientWidth + 1
    || node.getBoundingClientRect().right > innerWidth)
  .map((node) => node.textContent.slice(0, 100))"""
# Everything that a program printed or displayed. Only code may scroll sideways.
OUTPUTS = (
    "article :is(.cell_output, .edgewise-report, .sphx-glr-script-out, .highlight-text, .doctest)"
    " :is(div, p, pre, samp)"
)


@cache
def anchors_of(path):
    return set(re.findall(r'<\w[^<>]*\sid="([^"]*)"', path.read_text(encoding="utf-8")))


@pytest.mark.parametrize("name", PAGES)
def test_a_page_works_on_a_phone_in_the_dark(visit, base_url, name):
    page = visit(name, PHONE, color_scheme="dark")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert page.eval_on_selector_all("article :is(table, dt.sig)", OVERFLOWING) == []
    assert page.eval_on_selector_all(OUTPUTS, OVERFLOWING) == []
    contrast, element = page.evaluate(LOWEST_CONTRAST)
    assert contrast >= 4.5, element

    images = page.eval_on_selector_all("img", "all => all.map((i) => [i.alt, i.naturalWidth])")
    assert all(len(alt.split()) > 4 and width for alt, width in images), images

    for link in page.eval_on_selector_all("a[href]", "all => all.map((a) => a.href)"):
        if link.startswith("http://127.0.0.1"):
            assert link.startswith(base_url), "this link leaves the sub-path"
            address, anchor = urldefrag(link.removeprefix(base_url))
            assert (SITE / address).is_file(), link
            assert not anchor or unquote(anchor) in anchors_of(SITE / address), link


def test_a_long_name_in_a_table_wraps_on_a_phone(visit):
    page = visit("reference/benchmarks", PHONE)
    page.locator("article td span.pre").first.evaluate("name => name.textContent = 'a'.repeat(80)")
    page.evaluate("dispatchEvent(new Event('resize'))")
    assert page.eval_on_selector_all("article table", OVERFLOWING) == []


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("guides/hunt-a-nan", ".output.stream pre"),
        ("guides/hunt-a-nan", ".edgewise-report pre"),
        ("gallery/plot_faulty_layer", ".sphx-glr-script-out pre"),
    ],
)
def test_a_long_line_of_output_wraps_on_a_phone_and_would_be_caught_if_cut_off(visit, name, output):
    page = visit(name, PHONE)
    line = page.locator(output).first
    line.evaluate("pre => pre.textContent = '/a/long/path'.repeat(9) + ': y = log(x)'")
    assert page.eval_on_selector_all(OUTPUTS, OVERFLOWING) == []
    line.evaluate("pre => pre.style.whiteSpace = 'pre'")
    assert page.eval_on_selector_all(OUTPUTS, OVERFLOWING) != []


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_each_symptom_is_one_click_from_an_answer_on_the_first_screen(visit, base_url, viewport):
    page, reached = visit("index", viewport), []
    for card in page.locator(".sd-card").all():
        card.click()
        expect(page.locator(".answer")).to_be_in_viewport(ratio=0.99)
        reached.append(page.url.removeprefix(base_url).removesuffix(".html"))
        page.go_back()
    assert sorted(reached) == [name for name in PAGES_THAT_RAN if name.startswith("guides/")]


def test_a_phone_shows_every_group_of_symptoms_on_its_first_screen(visit):
    page = visit("index", PHONE)
    for group in page.locator("section:has(> .symptoms)").all():
        link = page.locator(f".symptom-groups a[href='#{group.get_attribute('id')}']")
        page.evaluate("scrollTo({top: 0, behavior: 'instant'})")
        expect(link).to_be_in_viewport(ratio=0.99)
        link.click()
        cards = group.locator(".sd-card")
        assert cards.count() <= 5, "split this group"
        expect(cards.first).to_be_in_viewport(ratio=0.99)
        expect(cards.last).to_be_in_viewport(ratio=0.99)


def test_a_claim_opens_to_show_its_check_and_where_it_held(visit):
    claim = visit("guides/kinks").locator(".claim-held").first
    expect(claim.locator("pre")).to_be_hidden()
    claim.locator("summary").click()
    expect(claim.locator("pre")).to_contain_text("TARGET")
    expect(claim.locator(".where-held li").first).to_contain_text("Held on")


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("guides/kinks", "import jax\n"),
        ("gallery/plot_stuck_at_bound", "import matplotlib.pyplot as plt\n"),
        ("reference/api", "import torch\nfrom edgewise import check_training\n"),
        ("install", 'pip install "edgewise[jax] @ git+'),
    ],
)
def test_a_copy_button_copies_code_without_prompts(visit, name, start):
    page = visit(name, permissions=CLIPBOARD)
    page.locator("div.highlight").first.hover()
    page.locator("button.copybtn").first.click()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied.startswith(start)
    assert ">>>" not in copied

"""Two ways to use the search page, and what it then shows."""

from playwright.sync_api import expect

from tests.reader.built_site import SITE

FIELD = ".bd-search-container input[type=search]"
EXPLANATIONS = "#error-matches .hit"
RESULTS = "#search-results .hit"

_PAGE_SCRIPT = (SITE / "_static/search-page.js").read_text(encoding="utf-8")
_RUN_AGAIN = """(field, [text, script]) => {
  field.value = text;
  // This fires the event that search-form.js handles.
  const search = `?${new URLSearchParams(new FormData(field.form))}`;
  document.querySelector("#search-results").replaceChildren();
  document.querySelector(".search-summary").replaceChildren();
  window.builtIndex ??= wordSearch(SEARCH_INDEX);
  new Function("location", "wordSearch", script)({ search }, () => builtIndex);
}"""


def submit_search(page, text):
    """As a reader does it: types into the field, presses Enter, and waits for the new page."""
    field = page.locator(FIELD)
    field.fill(text.replace("\n", " "))
    with page.expect_navigation():
        field.press("Enter")
    expect(page.locator(".search-summary")).not_to_be_empty()
    return page


def search_in_place(page, text):
    """Runs the page's own scripts again, without reloading it or rebuilding its index.

    That is several times faster than `submit_search`, and a test checks that the two agree.
    """
    page.eval_on_selector(FIELD, _RUN_AGAIN, [text.replace("\n", " "), _PAGE_SCRIPT])
    return page


def addresses(page):
    return page.eval_on_selector_all(RESULTS, "all => all.map((a) => a.getAttribute('href'))")

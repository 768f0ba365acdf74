import pytest

from edgewise_site.downloads import portable

SITE = "https://example.org/edgewise"


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("[a b](porting.md#find)", "guides/porting.html#find"),
        ("[a b](#why)", "guides/kinks.html#why"),
        ("[a b](../gallery/plot_one)", "gallery/plot_one.html"),
        (":doc:`a b </guides/porting>`", "guides/porting.html"),
    ],
)
def test_a_link_leads_to_the_site_or_becomes_its_text(text, target):
    assert portable(text, "guides/kinks", SITE) == f"[a b]({SITE}/{target})"
    assert portable(text, "guides/kinks", "") == "a b"


def test_only_the_markup_of_the_site_is_taken_out():
    text = "{.answer}\nCall {func}`~edgewise.claim`, [as here](https://example.org/a) on `[0, 1]`."
    plain = "Call `edgewise.claim`, [as here](https://example.org/a) on `[0, 1]`."
    assert portable(text, "guides/kinks", SITE) == plain

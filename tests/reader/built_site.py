"""What the last full build holds."""

import json
from functools import cache
from pathlib import Path

from bs4 import BeautifulSoup

ROOT = Path(__file__).parents[2]
SITE = ROOT / "docs" / "_build" / "html"
DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 375, "height": 667}
CLIPBOARD = ["clipboard-read", "clipboard-write"]

if not (SITE / "verification.json").exists():
    raise FileNotFoundError("these tests read the built site: run `nox -s docs` first")

CLAIMS = json.loads((SITE / "verification.json").read_bytes())["runs"][0]["claims"]
PAGES_THAT_RAN = sorted({claim["page"] for claim in CLAIMS})
EXAMPLES = [page for page in PAGES_THAT_RAN if page.startswith("gallery/")]
PAGES = sorted(
    path.relative_to(SITE).with_suffix("").as_posix()
    for path in SITE.rglob("*.html")
    if "_static" not in path.parts
)


@cache
def parsed(name):
    return BeautifulSoup((SITE / name).read_bytes(), "html.parser")


def claims_of(page):
    return [claim for claim in CLAIMS if claim["page"] == page]

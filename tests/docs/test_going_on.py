"""One build reports every false claim of a guide."""

GUIDE = """
```{code-cell}
from edgewise import claim, raises

n = 1
claim("First.", n == 2)
claim("True.", n == 1)
with raises(ValueError, "never"):
    int("1")
```

```{code-cell}
for m in (2,):
    claim("In a loop.", m == n)
n / 0
```
"""


def test_each_false_claim_is_at_its_line_and_so_is_what_then_stops_the_page(site):
    site.guide("guide", GUIDE)
    build, lines = site.only("guide"), (site.root / "docs/guides/guide.md").read_text().splitlines()
    expected = {
        '"First."': "false claim: First.\n  check: n == 2\n  seen: n = 1",
        "with raises": "nothing was raised",
        '"In a loop."': "false claim: In a loop.",
        "n / 0": "ZeroDivisionError",
    }
    for code, message in expected.items():
        line = next(number for number, text in enumerate(lines, 1) if code in text)
        assert message in build.error_at("guide.md", line)
    assert build.log.count("guide.md:") == len(expected)

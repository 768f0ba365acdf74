"""Keeps account of what ran, and writes ``verification.json`` if all of it held."""

import hashlib
import json
import platform
import shutil
import subprocess
from collections import Counter
from importlib import metadata
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.environment import BuildEnvironment
from sphinx.errors import ConfigError

from edgewise_site import device, pages
from edgewise_site.failure import PageError, fail

FORMAT = 1
FILE_NAME = "verification.json"
PACKAGES = ("jax", "jaxlib", "torch", "numpy", "optax")

ClaimRecord = dict[str, Any]

# By page name, for this build only: nothing about a result survives in Sphinx's environment.
_claims: dict[str, list[ClaimRecord]] = {}


def setup(app: Sphinx) -> None:
    app.connect("config-inited", _start, priority=1)
    app.connect("env-get-outdated", _everything)
    app.connect("doctree-read", _label_claims)
    app.connect("build-finished", _finish, priority=900)


def is_selected(config: Config, path: Path) -> bool:
    return config.edgewise_only in ("", path.stem)


def record(app: Sphinx, path: Path, claims: list[ClaimRecord]) -> None:
    if not claims:
        raise PageError(1, "the page runs code but makes no claim")
    page = _page_name(app, path)
    repeats: Counter[str] = Counter()
    _claims[page] = []
    for claim in claims:
        # From the call's source, so that an id outlives edits elsewhere and computed numbers.
        digest = hashlib.sha256(" ".join(claim["call"].split()).encode()).hexdigest()[:8]
        repeats[digest] += 1
        anchor = f"claim-{digest}" + (f"-{repeats[digest]}" if repeats[digest] > 1 else "")
        _claims[page].append(
            {
                "id": f"{page}#{anchor}",
                "page": page,
                "source": path.relative_to(app.confdir).as_posix(),
                "line": claim["line"],
                "text": f"{claim['text']} {claim['quote']}".strip(),
                **{key: claim[key] for key in ("status", "limits", "reason")},
            }
        )


def _page_name(app: Sphinx, path: Path) -> str:
    conf = app.config.sphinx_gallery_conf
    name = path.relative_to(app.srcdir).with_suffix("").as_posix()
    is_example = path.suffix == ".py"
    return name.replace(conf["examples_dirs"], conf["gallery_dirs"], 1) if is_example else name


def _start(app: Sphinx, config: Config) -> None:
    _claims.clear()
    Path(app.outdir, FILE_NAME).unlink(missing_ok=True)
    names = sorted({path.stem for path in pages.that_run(app.srcdir)})
    if config.edgewise_only not in ("", *names):
        raise ConfigError(f"no guide or example is named {config.edgewise_only!r}; try {names}")
    try:
        device.select(config.edgewise_device)
    except device.DeviceError as error:
        raise ConfigError(str(error)) from None


def _everything(app: Sphinx, env: BuildEnvironment, *changes: set[str]) -> set[str]:
    """A page depends on the library, the versions and the device, so it is always out of date."""
    return env.found_docs


def _label_claims(app: Sphinx, doctree: nodes.document) -> None:
    """Give each claim its anchor, and say under the page where it was checked."""
    claims = _claims.get(app.env.docname)
    if not claims:
        return
    shown = [n for n in doctree.findall(nodes.raw) if n.astext().startswith('<div class="claim ')]
    for node, claim in zip(shown, claims, strict=True):
        anchor = claim["id"].partition("#")[2]
        node[:] = [nodes.Text(node.astext().replace("<div ", f'<div id="{anchor}" ', 1))]
    statuses = Counter(claim["status"] for claim in claims)
    text = (
        f"This page ran on a {app.config.edgewise_device.upper()} with "
        f"JAX {metadata.version('jax')} and PyTorch {metadata.version('torch')}. "
        f"Claims that held: {statuses['held']}. Not run: {statuses['not run']}."
    )
    doctree.append(nodes.paragraph(text=text, classes=["page-verification"]))


def _finish(app: Sphinx, exception: Exception | None) -> None:
    # _warncount, because Sphinx applies -W to the status only after this event.
    if exception or app.statuscode or app._warncount:
        app.statuscode = 1
        return
    for path in pages.that_run(app.srcdir):
        if is_selected(app.config, path) and _page_name(app, path) not in _claims:
            fail(
                app, path, 1, "nothing on this page ran: it needs `file_format: mystnb` and claims"
            )
    if app.statuscode:
        return
    run = {
        "device": app.config.edgewise_device,
        "device_name": device.name(app.config.edgewise_device),
        "commit": _git(app, "rev-parse", "HEAD"),
        "uncommitted_changes": bool(_git(app, "status", "--porcelain")),
        "only": app.config.edgewise_only or None,
        "versions": {
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in PACKAGES},
        },
        "claims": [claim for page in sorted(_claims) for claim in _claims[page]],
    }
    text = json.dumps({"format": FORMAT, "runs": [run]}, indent=1, ensure_ascii=False)
    Path(app.outdir, FILE_NAME).write_text(text + "\n", encoding="utf-8")


def _git(app: Sphinx, *arguments: str) -> str:
    """Empty where the sources are not a git checkout."""
    if not shutil.which("git"):
        return ""
    result = subprocess.run(["git", *arguments], cwd=app.confdir, capture_output=True, text=True)
    return result.stdout.strip() if result.returncode == 0 else ""

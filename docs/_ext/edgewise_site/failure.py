"""How a check of the site fails."""

from pathlib import Path

from sphinx.application import Sphinx
from sphinx.util import logging

logger = logging.getLogger(__name__)


class PageError(Exception):
    def __init__(self, line: int | None, message: str) -> None:
        super().__init__(message)
        self.line = line


def fail(app: Sphinx, path: Path | str, line: int | None, message: str) -> None:
    """Report a fault and fail the build, with or without ``-W``. Other pages still run."""
    logger.error("%s", message, location=f"{path}:{line or 1}")
    app.statuscode = 1

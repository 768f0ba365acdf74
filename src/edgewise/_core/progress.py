"""Says now and then that long work goes on. It uses stderr, so as to spoil no printed result."""

import os
import sys
import time

# Seconds before the first line, and between two.
PATIENCE = 5.0


class Progress:
    def __init__(self) -> None:
        # What the diagnostic is doing, in a few words.
        self.stage = ""
        self._start = self._last = time.monotonic()
        # A run may redirect it.
        self._stream = sys.stderr

    def tick(self) -> None:
        """Between two steps of the work."""
        now = time.monotonic()
        if now - self._last >= PATIENCE and os.environ.get("EDGEWISE_PROGRESS") != "0":
            self._last = now
            facts = filter(None, [f"{now - self._start:.0f} s", self.stage])
            print(f"edgewise: {', '.join(facts)}", file=self._stream, flush=True)

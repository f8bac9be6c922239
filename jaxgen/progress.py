"""A progress bar for jobs that take a while."""

import sys
import time
from typing import Any

from tqdm import tqdm

_QUIET_SECONDS = 2


class Progress:
    """Shown in terminals and notebooks, once a job has run for a few seconds."""

    def __init__(self, rows: int | None, done: int = 0, unit: str = "rows") -> None:
        self._is_watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
        self._rows, self._done, self._tokens, self._start = rows, done, 0, time.monotonic()
        self._bar: Any = None
        self._unit = unit

    def update(self, rows: int, tokens: int = 0) -> None:
        """`rows` more have finished. `tokens` is how many have been drawn since the start."""
        seconds, self._tokens = time.monotonic() - self._start, max(self._tokens, tokens)
        if self._bar is None and self._is_watched and seconds > _QUIET_SECONDS:
            # Not made sooner: even a hidden bar takes a global lock, which Ctrl-C can leave held.
            style = {"unit": f" {self._unit}", "miniters": 0, "smoothing": 0, "leave": False}
            self._bar = tqdm(total=self._rows, initial=self._done, **style)
        self._done += rows
        if self._bar is not None:
            if self._tokens:
                self._bar.set_postfix_str(f"{self._tokens / seconds:,.0f} tokens/s", refresh=False)
            self._bar.update(rows)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

"""Where jaxgen keeps what it can always make again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path | None:
    """A folder under `JAXGEN_CACHE`, or else the user's cache. None if it cannot be made."""
    try:
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = Path(os.environ.get("JAXGEN_CACHE") or Path(home, "jaxgen"), name).expanduser()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code that gets run
    except (OSError, RuntimeError):
        return None
    return folder

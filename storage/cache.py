"""The user's cache folder, all of which can be deleted whenever nothing is running."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    return Path(os.environ.get("SLIPWAY_CACHE") or user_cache_path("slipway"))

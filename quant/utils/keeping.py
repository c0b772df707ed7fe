"""Keeping a user's file that is in the way. The GPU check needs this without any dependency."""

import os
from itertools import count
from pathlib import Path


def keep_aside(path: Path) -> Path:
    """Rename NAME.EXT to the first free NAME.kept-1.EXT, NAME.kept-2.EXT, ..., and return that."""
    names = (path.with_stem(f"{path.stem}.kept-{number}") for number in count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))

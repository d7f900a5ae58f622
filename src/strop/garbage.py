"""Keeps Python's garbage collector from slowing the start."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

FEWEST_FROZEN = 1000  # objects, if the program has frozen its own. Python 3.12 freezes some anyway.


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that imports large libraries. Collections would walk through their million objects
    again and again, for a fifth of the time."""
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # Not each time: uncounted, later models would never bring on a full collection.
            if len(sys.modules) > modules and gc.get_freeze_count() < FEWEST_FROZEN:
                gc.freeze()  # and back: all is then in the oldest generation, without a walk
                gc.unfreeze()
            gc.enable()

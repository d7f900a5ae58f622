"""Keeps Python's garbage collector out of the way."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def making_lasting_objects() -> Iterator[None]:
    """Importing torch and loading a model make a million objects, which collections would walk
    through again and again, for a quarter of the time."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # and back: they are then the oldest generation, without having been walked
        gc.unfreeze()
        gc.enable()

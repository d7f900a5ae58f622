import gc
import sys
import weakref

import pytest

from strop.garbage import collector_paused


class Cycle:
    def __init__(self):
        self.itself = self


def test_the_collector_runs_again_after_a_failure_and_frees_what_was_dropped(monkeypatch):
    with pytest.raises(KeyError), collector_paused():
        assert not gc.isenabled()
        monkeypatch.setitem(sys.modules, "just_imported", sys)
        dropped = weakref.ref(Cycle())
        raise KeyError
    assert gc.isenabled()
    gc.collect()
    assert dropped() is None

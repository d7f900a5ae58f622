"""The program of a `Child`."""

import os
import pickle
import shutil
import sys
import threading
from pathlib import Path

from strop.errors import StropError
from strop.ranks.spawning import adopt


def main(path: Path) -> int:
    threading.Thread(target=_end_with_parent, args=(path.parent,), daemon=True).start()
    found, task = pickle.loads(path.with_suffix(".job").read_bytes())
    adopt(*found)
    try:
        outcome = pickle.loads(task)()
    except (StropError, KeyboardInterrupt) as error:
        outcome = error
    draft = path.with_suffix(".partial")
    draft.write_bytes(pickle.dumps(outcome))
    draft.replace(path)
    return int(isinstance(outcome, StropError))


def _end_with_parent(folder: Path) -> None:
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

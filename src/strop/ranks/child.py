"""The program of a rank that `run_on_ranks` starts."""

import os
import pickle
import shutil
import sys
import threading
from pathlib import Path

from strop.errors import StropError
from strop.ranks.spawning import adopt


def main(folder: Path, rank: int) -> int:
    threading.Thread(target=_end_with_parent, args=(folder,), daemon=True).start()
    found, work, count, device, timeout = pickle.loads((folder / "job").read_bytes())
    adopt(*found)
    try:
        from strop.ranks.joining import Seat, joined

        seat = Seat(rank, count, rank, count, (folder / "meeting").as_uri())
        with joined(seat, device, timeout) as ranks:
            outcome = pickle.loads(work)(ranks)
    except (StropError, KeyboardInterrupt) as error:
        outcome = error
    (folder / str(rank)).write_bytes(pickle.dumps(outcome))
    return int(isinstance(outcome, StropError))


def _end_with_parent(folder: Path) -> None:
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))

import difflib
import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|CUBLAS_STATUS_ALLOC_FAILED"
)  # from torch
_ON_REFUSAL = "Choose a place that you may write to."
_ON_FULL = "Free some space, and run it again."
_NEXT_STEPS = dict.fromkeys((errno.ENOSPC, errno.EDQUOT), _ON_FULL) | dict.fromkeys(
    (errno.EROFS, errno.EACCES, errno.EPERM), _ON_REFUSAL
)


class StropError(ValueError):
    """A problem that the user can fix. The command shows its message, without a traceback."""


class OptionsError(StropError):
    """`problems` has a message for each option at fault, and under "" one about several."""

    problems: dict[str, str]


@contextmanager
def located(place: str) -> Iterator[None]:
    """Says where a problem inside the block is."""
    try:
        yield
    except StropError as error:
        raise StropError(f"{place}: {error}") from None


@contextmanager
def writing(place: object) -> Iterator[None]:
    """Gives a write that the system refused its cause and a next step."""
    try:
        yield
    except StropError:
        raise
    except Exception as error:
        if not (number := _system_error(error)):
            raise
        advice = _NEXT_STEPS.get(number, "Check the path and its disk.")
        raise StropError(f"Can't write {place}: {os.strerror(number)}. {advice}") from error


def _system_error(error: Exception) -> int | None:
    if isinstance(error, OSError):  # NumPy reports a short write without a number
        return error.errno or (errno.ENOSPC if " requested and " in str(error) else None)
    found = re.search(r"\(os error (\d+)\)", str(error))  # safetensors and tokenizers
    return int(found[1]) if found else None


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def install_hint(extra: str) -> str:
    """Strop is not on PyPI, so its extras come from its own folder."""
    return f"In a clone of Strop, run: pip install '.[{extra}]'"


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


class Stopped(KeyboardInterrupt):
    """A run was asked to stop, by Ctrl-C or by SIGTERM."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number

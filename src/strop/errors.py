import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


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


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


class Stopped(KeyboardInterrupt):
    """A run was asked to stop, by Ctrl-C or by SIGTERM."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number

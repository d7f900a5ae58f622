"""`strop chat`. Only answers go to stdout, so that it can be piped."""

from __future__ import annotations

import io
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

from strop.cli.parser import Call
from strop.console import printable, say
from strop.errors import StropError
from strop.garbage import collector_paused
from strop.options import parse_options
from strop.options.inference import ChatOptions

if TYPE_CHECKING:
    from strop.inference.chat import Chat

QUOTES = '"""'
HELP = f"""/clear        forget the conversation
/system TEXT  start again with this system prompt; without TEXT, with the first one
/undo         take back the last exchange
/retry        answer the last message again
/exit         leave, as Ctrl-D does
Put a message of several lines between lines of {QUOTES}. Ctrl-C stops an answer."""
_WITHOUT_SLASH = ("clear", "exit", "quit")  # as in LLaMA-Factory and ms-swift


def run(call: Call) -> None:
    talk(parse_options(ChatOptions, call.options, call.config))


def talk(options: ChatOptions) -> None:
    with collector_paused():
        from strop.inference.chat import Chat

    chat, is_terminal, unanswered = Chat(options), sys.stdin.isatty(), 0
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing)
        say("Type a message, or /help.")
    while True:
        try:
            if not _obey(chat, _read(is_terminal)):
                break
        except EOFError:
            break
        except KeyboardInterrupt:
            if not is_terminal:
                raise
            say("\nTo leave, type /exit or Ctrl-D.")
        except StropError as error:
            unanswered += 1
            say(f"strop: {error}")
    if unanswered and not is_terminal:  # a script has to learn of it
        raise StropError(f"{unanswered:,} of the messages got no answer.")


def _read(is_terminal: bool) -> str:
    def line(prompt: str) -> str:
        if is_terminal and not sys.stdout.isatty():
            print(prompt, end="", file=sys.stderr, flush=True)
        return input(prompt * (is_terminal and sys.stdout.isatty())).removesuffix("\r")

    if (first := line(">>> ").removeprefix("\ufeff")).strip() != QUOTES:
        return first
    lines = []
    with suppress(EOFError):
        while (text := line("... ")).strip() != QUOTES:
            lines.append(text)
    return "\n".join(lines)


def _obey(chat: Chat, text: str) -> bool:
    """Whether to go on. What is no command, such as a path, is a message."""
    word = text.strip()
    match (f"/{word}" if word in _WITHOUT_SLASH else word).split(maxsplit=1):
        case ["/exit" | "/quit"]:
            return False
        case ["/help"]:
            say(HELP)
        case ["/clear"]:
            chat.history = []
            say("The conversation is cleared.")
        case ["/system", *prompt]:
            chat.system, chat.history = prompt[0] if prompt else None, []
            say("The system prompt is set, and the conversation is cleared.")
        case ["/undo" | "/retry"] if not chat.history:
            say("There is no message yet.")
        case ["/undo"]:
            del chat.history[-2:]
            say("The last exchange is taken back.")
        case ["/retry"]:
            *chat.history, asked, _ = chat.history
            _show_answer(chat, asked["content"])
        case [_, *_]:
            _show_answer(chat, text)
    return True


def _show_answer(chat: Chat, text: str) -> None:
    pieces = chat.answer(text)
    with suppress(KeyboardInterrupt), _interruptible() as stop, closing(pieces):
        for piece in pieces:
            print(printable(piece), end="", flush=True)
            if stop.is_set():
                break
    print(flush=True)
    if chat.finish_reason != "stop":
        say("(Cut off at the length limit.)" if chat.finish_reason else "(Stopped.)")


@contextmanager
def _interruptible() -> Iterator[threading.Event]:
    """Ctrl-C waits for the end of the engine's step. A second one does not."""
    stop = threading.Event()

    def handle(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    before = signal.signal(signal.SIGINT, handle)
    try:
        yield stop
    finally:
        signal.signal(signal.SIGINT, before)

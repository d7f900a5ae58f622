import threading
from collections.abc import Callable
from concurrent.futures import Future


def in_background[T](work: Callable[[], T]) -> Future[T]:
    """On a daemon thread, so that work which never returns can't keep the program from ending."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def finished[T](result: T) -> Future[T]:
    future = Future[T]()
    future.set_result(result)
    return future

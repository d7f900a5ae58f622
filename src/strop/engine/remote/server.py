"""Keeps a server claimed and its weights current, through any restarts."""

import secrets
import threading
from collections.abc import Callable
from typing import Any

from strop.console import say
from strop.engine.remote.buckets import pack
from strop.engine.remote.identity import describe, require_match
from strop.engine.remote.link import Lines, Link, LostError
from strop.engine.remote.sending import HostCopy, Sender
from strop.errors import StropError
from strop.model.updates import WeightUpdate
from strop.options import TrainOptions
from strop.options.rollout import BASE_WEIGHTS
from strop.runs.source import Source

PAUSE = 0.2  # seconds between attempts
MOST_LOSSES = 5  # or a request that brings the server down would be sent for ever
NOTICE_AFTER = 3  # seconds


class Server:
    def __init__(self, source: Source, options: TrainOptions) -> None:
        self.link, self.trainer = Link(options), secrets.token_hex(16)
        self.source, self._mine = source, describe(source, options)
        self.card: dict[str, Any] = {}  # what the server said of itself
        self.sender = Sender(self.link, self.trainer, options)
        self._copy: HostCopy | None = None
        self._is_base = not source.adapter  # whether the base model is the one to sample from
        self._claim: Lines | None = None
        self._is_in_doubt, self._noticed = True, 0.0
        self._lock = threading.Lock()

    @property
    def weights(self) -> tuple[str, int]:
        """The name and the version of those that completions must come from."""
        if copy := self._copy:
            return copy.name, copy.version
        if not self._is_base:
            raise StropError("The engine can't sample until load_weights() has succeeded.")
        return BASE_WEIGHTS, 0

    def load(self, update: WeightUpdate) -> None:
        # All is read before anything can fail: under FSDP2, other ranks take part in the reading.
        self._copy, self._is_base = None, False
        packed = pack(update.tensors)
        self._copy = HostCopy(secrets.token_hex(16), update.version, update.adapter_config, *packed)
        try:
            self.persist(lambda: None)
        except StropError:
            self.drop_update()
            raise

    def drop_update(self) -> None:
        self._copy = None

    def persist(self, attempt: Callable[[], None], needs_weights: bool = True) -> None:
        """Makes attempts, on a server that is claimed and has the weights, until one succeeds."""
        link, losses = self.link, 0
        with link.waiting():
            while True:
                is_claimed = False
                try:
                    with self._lock:
                        self._renew_claim()
                        is_claimed = True
                        if needs_weights:
                            self._renew_weights()
                    return attempt()
                except LostError as error:
                    self._is_in_doubt, losses = True, losses + is_claimed
                    self._wait(str(error).rstrip("."), losses)

    def close(self) -> None:
        self.link.close()
        with self._lock:
            self.sender.leave_group()
            if self._claim:
                self._claim.close()
            self._claim, self._copy, self._is_in_doubt = None, None, True

    def _renew_claim(self) -> None:
        if not self._is_in_doubt:
            return
        claim = self.link.lines("/claim", {"trainer": self.trainer})
        try:
            require_match(self._mine, card := next(claim, {}), self.link.name)
            self.sender.meet(card["gpus"])
        except BaseException:
            claim.close()
            raise
        if self._claim:
            self._claim.close()
        self._claim, self.card, self._is_in_doubt = claim, card, False

    def _renew_weights(self) -> None:
        if self.card["weights"] == (name := self.weights[0]):
            return
        self.card["weights"] = None
        if self._copy:
            self.sender.send(self._copy)
        else:  # it still has the weights of an earlier run
            self.link.call("/weights/reset", {"trainer": self.trainer})
        self.card["weights"] = name

    def _wait(self, cause: str, losses: int) -> None:
        link = self.link
        if link.patience <= PAUSE and not link.closed.is_set():
            raise StropError(
                f"{link.name} was out of reach for {link.timeout:g} seconds ({cause}). "
                "Start `strop rollout` there, or raise vllm_server_timeout."
            ) from None
        if losses > MOST_LOSSES:
            raise StropError(
                f"{link.name} failed {losses} times on one request ({cause})."
            ) from None
        if link.timeout - link.patience > NOTICE_AFTER and self._noticed != link.heard:
            self._noticed = link.heard
            say(f"{link.name} is out of reach ({cause}). Waiting {link.patience:.0f} s for it.")
        link.closed.wait(PAUSE)

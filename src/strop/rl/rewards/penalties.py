"""Rewards of at most 0, for length and repetition."""

from strop.data.conversation import Conversation
from strop.errors import StropError
from strop.options import TrainOptions
from strop.rl.episode import Episode
from strop.rl.rewards.built_in import BuiltIn, last_text, setting


class Length(BuiltIn):
    def expected(self, row: Conversation) -> int:
        target = setting(row, "target_length", self.options.reward_target_length)
        if not (digits := str(target).removesuffix(".0")).isdecimal():
            raise StropError(f"'target_length' should be a number of tokens, not {target!r:.60}.")
        return int(digits)

    def __call__(self, row: Conversation, episode: Episode) -> float:
        return -abs(_tokens(episode) - self.expected(row)) / self.options.max_completion_length


class SoftOverlong(BuiltIn):
    """DAPO's: it falls from 0 to -1 over the last tokens before the limit."""

    def __init__(self, options: TrainOptions) -> None:
        super().__init__(options)
        self._limit = options.soft_max_length or options.max_completion_length
        self._ramp = options.soft_cache_length or max(1, self._limit // 5)
        if self._ramp > self._limit:
            raise StropError(f"soft_cache_length is above the limit of {self._limit} tokens.")

    def __call__(self, row: Conversation, episode: Episode) -> float:
        return max(-1.0, min(0.0, (self._limit - self._ramp - _tokens(episode)) / self._ramp))


class Repetition(BuiltIn):
    def __call__(self, row: Conversation, episode: Episode) -> float:
        words, size = last_text(episode).lower().split(), self.options.repetition_n_grams
        runs = [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
        repeats = len(runs) - len(set(runs))
        return self.options.repetition_max_penalty * repeats / len(runs) if repeats else 0.0


def _tokens(episode: Episode) -> int:
    """What tools and environments wrote does not count."""
    return sum(end - start for start, end in episode.spans) or len(episode.token_ids)

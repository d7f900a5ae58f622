"""Rewards that compare a completion with the row's solution."""

from strop.data.conversation import Conversation
from strop.options import TrainOptions
from strop.rl.accuracy import is_correct, solution_text
from strop.rl.episode import Episode
from strop.rl.rewards.built_in import BuiltIn, final_answer, last_text
from strop.rl.rewards.worker import Worker


class Accuracy(BuiltIn):
    def __init__(self, options: TrainOptions) -> None:
        super().__init__(options)
        self._same = Worker("strop.rl.rewards.expressions:same_expression", options.reward_timeout)

    def expected(self, row: Conversation) -> str:
        return solution_text(row.solution, "accuracy")

    def __call__(self, row: Conversation, episode: Episode) -> float:
        return float(is_correct(last_text(episode), self.expected(row), self._same))


class ExactMatch(BuiltIn):
    def expected(self, row: Conversation) -> list[str]:
        many = isinstance(row.solution, list) and row.solution
        return [solution_text(one, "exact_match").strip() for one in many or [row.solution]]

    def __call__(self, row: Conversation, episode: Episode) -> float:
        return float(final_answer(episode) in self.expected(row))

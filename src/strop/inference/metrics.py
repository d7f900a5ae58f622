"""`acc` and `rouge`: rewards that compare a response with the row's own answer."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from strop.data.conversation import Conversation, Message, Tool
from strop.data.templates.calls import read_answer
from strop.errors import StropError, suggestion
from strop.options import TrainOptions
from strop.rl.accuracy import solution_text
from strop.rl.episode import Episode
from strop.rl.reward_functions import BUILT_IN, RewardFunction, load_reward_functions
from strop.rl.rewards.built_in import BuiltIn, final_answer

Words = Sequence[str]
# Scripts that put no spaces between words, as Unicode's character names start.
_UNSPACED = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


def words(text: str) -> list[str]:
    """Runs of letters and digits, in lower case. In Chinese and the like, single characters."""
    return "".join(map(_spaced, unicodedata.normalize("NFKC", text).casefold())).split()


@cache
def _spaced(character: str) -> str:
    if unicodedata.category(character)[0] not in "LMN":
        return " "
    return f" {character} " if unicodedata.name(character, "").startswith(_UNSPACED) else character


def rouge_n(size: int, response: Words, reference: Words) -> float:
    ours, theirs = (
        Counter(zip(*(text[start:] for start in range(size)), strict=False))
        for text in (response, reference)
    )
    return _f1((ours & theirs).total(), ours.total(), theirs.total())


def rouge_l(response: Words, reference: Words) -> float:
    """By the longest common subsequence. A row of its table is the bits of one integer."""
    places: dict[str, int] = {}
    for place, word in enumerate(reference):
        places[word] = places.get(word, 0) | 1 << place
    row = everywhere = (1 << len(reference)) - 1
    for word in response:
        matches = row & places.get(word, 0)
        row = ((row + matches) | (row - matches)) & everywhere
    return _f1(len(reference) - row.bit_count(), len(response), len(reference))


def _f1(shared: int, ours: int, theirs: int) -> float:
    return 2 * shared / (ours + theirs) if shared else 0.0


def reference_calls(row: Conversation) -> list[dict[str, Any]]:
    answers = row.messages[row.answer_start :]
    return answers[-1].get("tool_calls", []) if answers else []


def _references(row: Conversation, metric: str) -> list[str]:
    """A row may list several. Reasoning counts on neither side."""
    many = isinstance(row.solution, list) and row.solution
    written = (str(one).lower() if isinstance(one, bool) else one for one in many or [row.solution])
    return [final_answer(Episode(solution_text(one, metric))) for one in written]


def _composed(text: str) -> str:
    """An accent may be written as a character of its own."""
    return unicodedata.normalize("NFC", text)


class Acc(BuiltIn):
    """The same text, or, if the row's answer calls tools, the same calls."""

    def expected(self, row: Conversation) -> list[Any]:
        calls = reference_calls(row)
        return [call["function"] for call in calls] or _references(row, "acc")

    def __call__(self, row: Conversation, episode: Episode) -> float:
        if not reference_calls(row):
            return float(_composed(final_answer(episode)) in map(_composed, self.expected(row)))
        made = parsed_answer(episode.text, row.tools).get("tool_calls", [])
        return float([call["function"] for call in made] == self.expected(row))


class Rouge(BuiltIn):
    def __init__(self, options: TrainOptions, measure: Callable[[Words, Words], float]) -> None:
        super().__init__(options)
        self._measure = measure

    def expected(self, row: Conversation) -> list[list[str]]:
        if not (references := list(filter(None, map(words, _references(row, "rouge"))))):
            raise StropError("rouge needs an answer that has words.")
        return references

    def __call__(self, row: Conversation, episode: Episode) -> float:
        response = words(final_answer(episode))
        return max(self._measure(response, reference) for reference in self.expected(row))


def parsed_answer(text: str, tools: list[Tool] | None) -> Message:
    """A broken call is only text."""
    try:
        return read_answer(text, tools or ())
    except StropError:
        return {"role": "assistant", "content": text}


ROUGES: dict[str, Callable[[Words, Words], float]] = {
    "rouge-1": partial(rouge_n, 1),
    "rouge-2": partial(rouge_n, 2),
    "rouge-l": rouge_l,
}
METRICS = ("acc", "rouge", *ROUGES)
PERPLEXITY = "perplexity"


def load_metrics(
    specs: list[str | RewardFunction], options: TrainOptions
) -> dict[str, RewardFunction]:
    """By name, with reward functions first, and in their order."""
    own: dict[str, RewardFunction] = {}
    rewards, known = [], [*METRICS, PERPLEXITY, *BUILT_IN]
    for spec in specs:
        if spec == "acc":
            own["acc"] = Acc(options)
        elif spec in ("rouge", *ROUGES):
            own |= {n: Rouge(options, f) for n, f in ROUGES.items() if spec in ("rouge", n)}
        elif spec == PERPLEXITY:
            raise StropError("perplexity scores no responses. Use it as `strop eval`'s metric.")
        elif isinstance(spec, str) and ":" not in spec and spec not in known:
            raise StropError(
                f"Unknown metric '{spec}'. Use {', '.join(known)} or file.py:function."
                + suggestion(spec, known)
            )
        else:
            rewards.append(spec)
    functions = load_reward_functions(rewards, options)
    if clash := functions.keys() & {*own, PERPLEXITY}:
        raise StropError(f"Two metrics are named {clash.pop()}. Rename the function.")
    return functions | own


def reads_tokens(specs: list[str | RewardFunction]) -> bool:
    """Whether any of these may need the ids that were sampled."""
    return any(spec not in (*METRICS, "accuracy", "exact_match") for spec in specs)

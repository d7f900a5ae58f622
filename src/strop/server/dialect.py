"""How a model marks its reasoning and its tool calls, found from its chat template."""

from strop.data.renderer import Renderer
from strop.data.templates.calls import CALL_TAGS, THINK, THOUGHT_TAGS, CallTags
from strop.data.templates.habits import CALL, QUESTION, RULE, TOOL
from strop.errors import StropError
from strop.server.answers import AnswerReader, Calling


class Dialect:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self.template = str(renderer.tokenizer.chat_template)
        added = renderer.tokenizer.added_tokens_decoder
        self.token_of: dict[str, int] = {token.content: i for i, token in added.items()}
        self.thought = next((t for t in THOUGHT_TAGS if t.closing in self.template), THINK)
        self.reasons = self.thought.closing in self.template

        call = self._sample_call()
        self.arguments_key = "parameters" if '"parameters"' in call else "arguments"
        # None if Strop can't read this template's calls.
        self.call_tags = next((tags for tags in CALL_TAGS if self._reads(call, tags)), None)

    def thought_is_open(self, prompt_ids: list[int]) -> bool:
        return self._ending(prompt_ids).endswith(self.thought.opening)

    def may_open_thought(self, prompt_ids: list[int]) -> bool:
        return self.reasons and not self._ending(prompt_ids).endswith(self.thought.closing)

    def _ending(self, prompt_ids: list[int]) -> str:
        return self._renderer.decode(prompt_ids[-24:], special=True).rstrip()

    def _sample_call(self) -> str:
        """This also adopts every prelude, so that no request changes the template under another."""
        template = self._renderer.template
        try:
            messages = template.prepare([RULE, QUESTION, CALL], [TOOL])
            return template.turn(messages, tools=[TOOL])[1]
        except StropError:
            return ""

    def _reads(self, call: str, tags: CallTags) -> bool:
        if tags.opening not in call:
            return False
        renderer = self._renderer
        ids = [t for t in renderer.pieces.encode([call])[0] if t not in renderer.stop_ids]
        text = renderer.decode(ids).rpartition(self.thought.closing)[2]
        found = AnswerReader(self.thought, False, Calling(tags, [TOOL], True)).read(text, True)
        functions = [one["function"] for one in found.get("tool_calls", ())]
        return functions == [CALL["tool_calls"][0]["function"]]

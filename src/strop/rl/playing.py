"""Plays episodes of several turns. Each goes on as soon as its own tools have answered."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial

from strop.background import finished, in_background
from strop.data.conversation import Conversation, Message
from strop.data.renderer import Renderer
from strop.data.templates.calls import read_answer
from strop.data.templates.habits import ANSWER, CALL, QUESTION, TOOL
from strop.engine import Completion, Engine, Request
from strop.engine.sequence import Sequence
from strop.errors import StropError, first_line
from strop.options import TrainOptions
from strop.rl.environments import Environment, World, take_step
from strop.rl.episode import Episode

QUICK_SECONDS = 0.01  # tools this fast rejoin the very next batch, which keeps runs repeatable
Reply = tuple[list[Message], float | None]


@dataclass(eq=False)
class _Play:
    conversation: Conversation
    request: Request
    sequence: Sequence
    episode: Episode = field(default_factory=lambda: Episode(messages=[]))
    environment: Environment | None = None
    deadline: float = 0.0


class Player:
    def __init__(self, engine: Engine, world: World, options: TrainOptions) -> None:
        self.engine, self.world, self.options = engine, world, options
        if world.tools:
            _check_calls_can_be_read(engine.renderer)

    def play(
        self, conversations: list[Conversation], requests: list[Request]
    ) -> list[list[Episode]]:
        with self.engine.session() as session:
            rows = zip(conversations, requests, session.submit(requests), strict=True)
            groups = [[_Play(row, request, s) for s in group] for row, request, group in rows]
            writing, waiting = (
                [play for group in groups for play in group],
                dict[_Play, Future[Reply]](),
            )
            while writing or waiting:
                if writing:
                    session.step()
                started = []
                for play in [play for play in writing if play.sequence.completion]:
                    writing.remove(play)
                    if self._take_turn(play):
                        waiting[play] = self._ask(play)
                        started.append(waiting[play])
                wait(started, QUICK_SECONDS)
                if not writing:
                    wait(waiting.values(), 0.1, FIRST_COMPLETED)
                for play, reply in list(waiting.items()):
                    if reply.done() or time.monotonic() > play.deadline:
                        del waiting[play]
                        if request := self._next_request(play, reply):
                            ((play.sequence,),) = session.submit([request])
                            writing.append(play)
        return [[play.episode for play in group] for group in groups]

    def _take_turn(self, play: _Play) -> bool:
        """Records what the model wrote. Returns whether that gets an answer."""
        completion: Completion = play.sequence.completion  # type: ignore[assignment]
        play.episode.token_ids = play.sequence.token_ids[len(play.request.prompt_ids) :]
        play.episode.add_turn(completion)
        if completion.finish_reason == "length":
            play.episode.add_messages([{"role": "assistant", "content": completion.text}])
        return completion.finish_reason != "length"

    def _ask(self, play: _Play) -> Future[Reply]:
        message, text = {"role": "assistant", "content": play.episode.text}, play.episode.text
        refusal: list[Message] = []
        try:
            if self.world.tools or play.conversation.tools:
                message = read_answer(text, play.conversation.tools or ())
        except StropError as error:
            if self.world.tools:
                refusal = [{"role": "tool", "name": "", "content": f"Error: {error}"}]
        play.episode.add_messages([message])
        play.deadline = time.monotonic() + self.options.tool_timeout
        if refusal:
            return finished((refusal, None))
        return in_background(partial(self._answer, play, message))

    def _answer(self, play: _Play, message: Message) -> Reply:
        if self.world.tools and "tool_calls" in message:
            return [self.world.run_call(call) for call in message["tool_calls"]], None
        if play.environment is None:
            play.environment = self.world.new_environment(play.conversation)
        return ([], None) if play.environment is None else take_step(play.environment, message)

    def _next_request(self, play: _Play, reply: Future[Reply]) -> Request | None:
        episode, place, renderer = play.episode, play.conversation.place, self.engine.renderer
        messages, reward = self._received(play, reply)
        if reward is not None:
            episode.reward = (episode.reward or 0.0) + reward
        if not messages or len(episode.spans) == self.options.max_turns:
            return None
        try:
            ids = play.sequence.token_ids + _reply_ids(renderer, play, messages)
        except StropError as error:
            raise StropError(
                f"{place}: the environment's reply can't be rendered: {error}"
            ) from None
        if len(ids) >= renderer.context_length:
            episode.finish_reason = "length"
            return None
        episode.add_messages(messages)
        # Episodes with equal pasts must still draw their own numbers.
        seed = int(play.sequence.random.spawn(1)[0].integers(2**62))
        return Request(ids, play.request.options.model_copy(update={"n": 1, "seed": seed}))

    def _received(self, play: _Play, reply: Future[Reply]) -> Reply:
        place, last = play.conversation.place, (play.episode.messages or [{}])[-1]
        if not reply.done():
            if not (self.world.tools and "tool_calls" in last):
                raise StropError(f"The environment took longer than tool_timeout on {place}.")
            names = [call["function"]["name"] for call in last["tool_calls"]]
            return [{"role": "tool", "name": n, "content": "Error: timed out"} for n in names], None
        if error := reply.exception():
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise StropError(f"The environment failed on {place} with {cause}") from error
        return reply.result()


def _reply_ids(renderer: Renderer, play: _Play, messages: list[Message]) -> list[int]:
    """What the template puts between the end of an answer and the start of the next.

    The answer itself is never rendered again, so its ids stay those that were sampled.
    """
    results = sum(message["role"] == "tool" for message in messages)
    stand_in = CALL | {"tool_calls": CALL["tool_calls"] * results} if results else ANSWER
    tools, variables = play.conversation.tools, play.conversation.template_variables
    prepared = renderer.template.prepare([QUESTION, stand_in, *messages], tools)
    text = renderer.template.prompt(prepared, **variables | ({"tools": tools} if tools else {}))
    parts = text.split("ProbeArgument" if results else ANSWER["content"], max(results, 1))
    ids = renderer.pieces.encode([parts[-1]])[0].tolist()
    end = (renderer.call_end if results else renderer.answer_end).token
    return ids[ids.index(end) + 1 :] if end in ids else ids


def _check_calls_can_be_read(renderer: Renderer) -> None:
    prepared = renderer.template.prepare([QUESTION, CALL], [TOOL])
    _, answer = renderer.template.turn(prepared, tools=[TOOL])
    text = renderer.decode(renderer.pieces.encode([answer])[0].tolist())
    try:
        calls = read_answer(text.strip()).get("tool_calls", [])
    except StropError:
        calls = []
    if [call["function"] for call in calls] != [CALL["tool_calls"][0]["function"]]:
        raise StropError(f"Strop can't read this chat template's tool calls, such as {answer!r}.")

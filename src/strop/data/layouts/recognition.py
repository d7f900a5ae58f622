"""Recognises a row's layout from its own columns, and turns it into a Conversation."""

import os
from contextlib import suppress
from typing import Any

from strop.data.conversation import Conversation, Message
from strop.data.layouts.columns import (
    ANSWERS,
    PROMPTS,
    REJECTED,
    SYSTEMS,
    TURNS,
    VERDICTS,
    Spelling,
)
from strop.data.layouts.fields import Fields
from strop.data.layouts.messages import MEDIA, drop_foreign_arguments, read_tools
from strop.data.layouts.values import as_json, as_number, as_text, as_truth
from strop.errors import StropError

PAIRED, SAMPLED = ("rm", "dpo"), ("ppo", "grpo")


def read_conversation(cells: dict[str, Any], spelling: Spelling, stage: str) -> Conversation:
    fields = Fields(cells, spelling)
    if media := fields.first(MEDIA):
        raise StropError(f"the column '{fields.names[media]}' holds media. Strop trains on text.")
    has_chat = fields.first((*TURNS, *PROMPTS, "input", "chosen"))
    if stage == "unlabelled":  # for a classifier that is in use, a label is optional
        try:
            return _labelled(fields, bool(has_chat))
        except StropError:
            return _judged(fields, bool(has_chat))
    if stage == "classes":
        return _labelled(fields, bool(has_chat))
    if stage == "pt" or (stage == "sft" and not has_chat and "text" in fields):
        return Conversation([], text=_document(fields), unused=fields.unused())
    conversation = _exchange(fields, stage)
    _add_context(conversation, fields)
    if stage in SAMPLED:
        _prepare_for_rewards(conversation, fields)
    else:
        _add_verdict(conversation, fields, stage)
        conversation.unused = fields.unused()
        if conversation.messages[-1]["role"] != "assistant":
            conversation.unused.append("messages after the last answer")
    return conversation


def _labelled(fields: Fields, has_chat: bool) -> Conversation:
    if "label" not in fields:
        raise fields.lack_of(("label",), "a classifier needs the column 'label'")
    label = fields.take("label")
    label = int(label) if isinstance(label, float) and label.is_integer() else label
    if isinstance(label, float | list | dict):
        raise StropError(f"'label' should name one class, not {label!r:.60}.")
    conversation = _judged(fields, has_chat)
    conversation.target = str(label).lower() if isinstance(label, bool) else str(label).strip()
    conversation.unused = fields.unused()
    return conversation


def _judged(fields: Fields, has_chat: bool) -> Conversation:
    if not has_chat and "text" in fields:
        return Conversation([], text=fields.text("text"), unused=fields.unused())
    conversation = _prompt(fields, "classes")
    if conversation.answer_start == len(conversation.messages) and fields.first(ANSWERS):
        conversation.messages += fields.answer()
    _add_context(conversation, fields)
    conversation.unused = fields.unused()
    return conversation


def _document(fields: Fields) -> str:
    if "text" in fields:
        return fields.text("text")
    if name := fields.first(TURNS):  # ms-swift writes a document as a lone answer
        messages = fields.messages(name)
        if len(messages) == 1 and messages[0]["content"].strip():
            return messages[0]["content"]
    elif (name := fields.first(PROMPTS)) and not fields.first((*ANSWERS, "chosen")):
        return fields.text(name)
    raise fields.lack_of(("text",), "stage pt needs the column 'text'")


def _exchange(fields: Fields, stage: str) -> Conversation:
    """The prompt, the answer to it, and any rejected answer."""
    wants_pair = stage in (*PAIRED, "kto")
    has_answer = fields.first((*TURNS, *ANSWERS[:-2]))
    if "chosen" in fields and (wants_pair or not has_answer):
        return _pair(fields)
    conversation = _prompt(fields, stage)
    if stage in SAMPLED:  # here an answer is for rewards only, and may be any value
        if conversation.answer_start == len(conversation.messages):
            with suppress(StropError):
                if "chosen" in fields and not fields.first(ANSWERS[:-2]):
                    return _pair(fields)
                if "sort" in fields or _are_texts(fields.peek("response") or fields.peek("output")):
                    conversation.messages += fields.ranked_answers()[:1]
        return conversation
    if conversation.answer_start == len(conversation.messages):
        if "chosen" in fields and not fields.first(ANSWERS[:-2]):
            return _pair(fields)
        if (wants_pair or "sort" in fields) and (ranked := fields.ranked_answers()):
            conversation.messages += ranked[:1]
            conversation.rejected = ranked[1:]
        else:
            if conversation.messages[-1]["role"] == "assistant":
                raise StropError("the prompt ends inside an answer. Move that text to the answer.")
            conversation.messages += fields.answer()
    if wants_pair and (name := fields.first(REJECTED)):
        worse = fields.turns(name, "assistant")
        if worse[0]["role"] != "assistant":
            return _fork(conversation.messages, worse)
        conversation.rejected = worse
    return conversation


def _are_texts(cell: Any) -> bool:
    return isinstance(cell, list) and all(isinstance(item, str) for item in cell)


def _prompt(fields: Fields, stage: str) -> Conversation:
    """All turns but the answer. `messages` may hold the answer too."""
    if name := fields.first(TURNS):
        messages = fields.messages(name)
        is_answered = messages[-1]["role"] == "assistant"
        return Conversation(messages, len(messages) - is_answered, trains_history=True)
    name = fields.prompt_name(("input", "text") if stage in SAMPLED else ("input",))
    if name == "src" and (turns := fields.parallel_turns()):
        is_answered = turns[-1]["role"] == "assistant"
        return Conversation(turns, len(turns) - is_answered, trains_history=True)
    asked = fields.turns(name, "user")
    takes_input = name == "instruction" or (name != "input" and fields.is_renamed("input"))
    if takes_input and "input" in fields and len(asked) == 1:
        detail = as_text(fields.take("input"), "'input'")
        asked[0]["content"] += f"\n{detail}" if detail.strip() else ""
    history = fields.history()
    is_text = not history and not isinstance(fields.take(name), list | dict)
    messages = history + asked
    return Conversation(messages, len(messages), bool(history), prompt_is_text=is_text)


def _pair(fields: Fields) -> Conversation:
    better = fields.turns("chosen", "assistant")
    name = fields.first(REJECTED)
    worse = fields.turns(name, "assistant") if name else None
    if better[0]["role"] != "assistant":  # whole conversations
        _check_repeated_prompt(fields, better)
        return _fork(better, worse) if worse else Conversation(better, len(better) - 1, True)
    if fields.first((*TURNS, *PROMPTS, "input")) or not worse:
        conversation = _prompt(fields, "dpo")
        conversation.messages, conversation.rejected = conversation.prompt + better, worse
        return conversation
    return _fork_text(better[0]["content"], worse[0]["content"])


def _check_repeated_prompt(fields: Fields, messages: list[Message]) -> None:
    if "prompt" in fields:
        held = [message["content"] for message in messages]
        for message in fields.turns("prompt", "user"):
            if not any(message["content"].strip() in text for text in held):
                raise StropError("'chosen' is a whole conversation, but lacks part of 'prompt'.")


def _fork(better: list[Message], worse: list[Message]) -> Conversation:
    pairs = zip(better[:-1], worse[:-1], strict=False)
    shared = next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(better), len(worse)) - 1)
    if not shared or {better[shared]["role"], worse[shared]["role"]} != {"assistant"}:
        raise StropError("the chosen and the rejected conversation have different prompts.")
    return Conversation(better, shared, trains_history=True, rejected=worse[shared:])


def _fork_text(better: str, worse: str) -> Conversation:
    """Two texts with one beginning, which is their prompt. It ends with a whole word."""
    shared = os.path.commonprefix([better, worse])  # noqa: RUF071
    end = max(shared.rfind(" "), shared.rfind("\n")) if " " in shared else len(shared)
    if not shared[:end].strip():
        raise StropError("there is no prompt, and 'chosen' and 'rejected' don't start alike.")
    chosen, rejected = ({"role": "assistant", "content": text[end:]} for text in (better, worse))
    messages = [{"role": "user", "content": shared[:end]}, chosen]
    return Conversation(messages, 1, rejected=[rejected], is_raw=True, prompt_is_text=True)


def _add_context(conversation: Conversation, fields: Fields) -> None:
    if conversation.messages[0]["role"] != "system":
        context = fields.peek("context")
        system = None
        if name := fields.first(SYSTEMS):
            system = as_text(fields.take(name), f"'{name}'")
        elif "src" in fields and isinstance(context, dict) and context.get("system"):
            system = as_text(fields.take("context")["system"], "the context's system")
        if system and system.strip():
            conversation.messages.insert(0, {"role": "system", "content": system})
            conversation.answer_start += 1
    if "tools" in fields and (tools := read_tools(fields.take("tools"))):
        conversation.tools = tools
        drop_foreign_arguments(conversation.messages + (conversation.rejected or []), tools)
    if "enable_thinking" in fields:
        thinks = as_truth(fields.take("enable_thinking"), "'enable_thinking'")
        conversation.template_variables = {"enable_thinking": thinks}
    if "chat_template_kwargs" in fields:
        variables = as_json(fields.take("chat_template_kwargs"), "'chat_template_kwargs'")
        if not isinstance(variables, dict):
            raise StropError("'chat_template_kwargs' should be an object.")
        if taken := variables.keys() & {"messages", "tools", "add_generation_prompt", "self"}:
            raise StropError(f"'chat_template_kwargs' can't set '{taken.pop()}'.")
        conversation.template_variables |= variables


def _add_verdict(conversation: Conversation, fields: Fields, stage: str) -> None:
    if stage in PAIRED:
        if conversation.rejected is None:
            raise fields.lack_of(REJECTED, f"stage {stage} needs 'chosen' and 'rejected'")
        if stage == "rm" and "margin" in fields:
            conversation.target = as_number(fields.take("margin"), "'margin'")
    elif stage == "sft" and conversation.rejected:
        conversation.rejected = None
        fields.used -= set(REJECTED)
    elif conversation.rejected is None:
        name = fields.first(VERDICTS)
        # In SFT, a `label` of 0 or 1 may be a class, except in TRL's layout.
        spellings = ("true", "false", "0", "1") if "completion" in fields else ("true", "false")
        is_truth = str(fields.peek("label")).strip().lower() in spellings
        if name and (stage == "kto" or name == "kto_tag" or is_truth):
            conversation.desirable = as_truth(fields.take(name), f"'{name}'")
        elif stage == "kto":
            raise fields.lack_of(VERDICTS, "stage kto needs a 'label' of true or false, or a pair")


def _prepare_for_rewards(conversation: Conversation, fields: Fields) -> None:
    if not conversation.prompt or conversation.prompt[-1]["role"] == "assistant":
        raise StropError("the prompt should end with a turn for the assistant to reply to.")
    conversation.cells = fields.cells | {k: fields.cells[v] for k, v in fields.names.items()}
    grading = fields.cells.get("reward_model")  # verl's
    truth = grading.get("ground_truth") if isinstance(grading, dict) else None
    written = [fields.peek("solution"), truth, fields.peek("answer")]
    answers = [message["content"] for message in conversation.messages[conversation.answer_start :]]
    conversation.unused = fields.unused()
    with suppress(StropError):
        _add_verdict(conversation, fields, "grpo")
    if conversation.desirable is False:  # the answer that training would judge is a wrong one
        written = written if answers or fields.first(ANSWERS[:-2]) else [truth]
        written.append(fields.cells.get("ground_truth"))
        conversation.messages = conversation.prompt
    else:
        written += [*answers[-1:], fields.cells.get("ground_truth"), *map(fields.peek, ANSWERS)]
    solution = next((value for value in written if value is not None), None)
    if isinstance(solution, list) and solution and solution is fields.peek("completion"):
        solution = fields.messages("completion")[-1]["content"]
    conversation.solution = solution

"""Ollama's Modelfile, with a Go template that gives the prompts of the model's own."""

import re

from strop.console import say
from strop.data.renderer import Renderer
from strop.data.templates.habits import CALL, QUESTION, TOOL
from strop.inference.export.gguf.gaps import Layout, learn_layout
from strop.inference.export.gguf.vocabulary import Vocabulary

# Every action starts with `{{-`, so the lines and their indents are not part of the prompt.
# `before X` is given the kind of the last part, and writes the text that leads to one of kind X.
_BODY = """
{{- $last := "start" }}{{- $system := DEFAULT_SYSTEM }}
{{- range $index, $message := .Messages }}
  {{- if and (eq $index 0) (eq .Role "system") }}{{- $system = .Content }}
  {{- else }}
    {{- if OPENING }}
      {{- if $system }}
        {{- template "before system" $last }}{{- template "system" $system }}{{- $last = "system" }}
      {{- end }}OFFERS
    {{- end }}
    {{- if HAS_TEXT }}ROLES
      {{- end }}
    {{- end }}CALLS
  {{- end }}
{{- end }}
{{- if ne $last "assistant" }}{{- template "before end" $last }}{{- end }}"""
_ROLE = """
      {{- else if eq .Role "KIND" }}
        {{- template "before KIND" $last }}{{- template "KIND" .Content }}{{- $last = "KIND" }}"""
_OFFERS = """
      {{- range $.Tools }}
        {{- template "before offer" $last }}{{- template "offer" .Function }}{{- $last = "offer" }}
      {{- end }}"""
_CALLS = """
    {{- range .ToolCalls }}
      {{- template "before name" $last }}{{- .Function.Name }}{{- template "before arguments" "" }}
      {{- template "json" .Function.Arguments }}{{- $last = "arguments" }}
    {{- end }}"""
# Python's JSON, which the model learnt, has a space after each comma and colon. Go's has none.
_TOOL_HELPERS = r"""
{{- define "json" }}
  {{- $text := json . }}{{- $quoted := false }}{{- $escaped := false }}
  {{- range $index := len $text }}
    {{- $byte := slice (slice $text $index) 0 1 }}{{- $byte }}
    {{- if $escaped }}{{- $escaped = false }}
    {{- else if eq $byte "\\" }}{{- $escaped = true }}
    {{- else if eq $byte "\x22" }}{{- $quoted = not $quoted }}
    {{- else if and (not $quoted) (eq $byte "," ":") }}{{- " " }}
    {{- end }}
  {{- end }}
{{- end }}
{{- define "offer" }}
  {{- `{"type": "function", "function": {"name": ` }}{{- json .Name }}
  {{- `, "description": ` }}{{- json .Description }}
  {{- `, "parameters": {"type": ` }}{{- json .Parameters.Type }}
  {{- `, "properties": ` }}{{- template "json" .Parameters.Properties }}
  {{- with .Parameters.Required }}{{- `, "required": ` }}{{- template "json" . }}{{- end }}
  {{- with .Parameters.Defs }}{{- `, "$defs": ` }}{{- template "json" . }}{{- end }}
  {{- "}}}" }}
{{- end }}"""
_TRIM = r"""
{{- define "trim" }}{{- if . }}
  {{- $end := len (slice . 1) }}
  {{- if eq (slice . 0 1) " " "\n" "\r" "\t" }}{{- template "trim" (slice . 1) }}
  {{- else if eq (slice . $end) " " "\n" "\r" "\t" }}{{- template "trim" (slice . 0 $end) }}
  {{- else }}{{- . }}
  {{- end }}
{{- end }}{{- end }}"""
_ROLES = "system", "user", "assistant", "tool"
# Stands in for a gap that the model's template refuses. Ollama renders such chats as it trims them.
_USUALLY_AFTER = {"user": "assistant", "assistant": "user", "end": "user"}


def modelfile(weights: str, renderer: Renderer, vocabulary: Vocabulary) -> str:
    layout = learn_layout(renderer.template)
    for (before, kind), text in layout.gaps.items():
        if before == "start":  # Ollama adds the BOS token by itself
            bos = renderer.tokenizer.bos_token if vocabulary.adds_bos else ""
            layout.gaps[before, kind] = vocabulary.lead + text.removeprefix(bos)
    if not layout.has_tools:
        say("Ollama will refuse requests with tools: its templates can't write this model's form.")
    template = _go_template(layout, renderer.template.system)
    if layout.has_tools:
        template += _call_hint(renderer)
    settings = {"repeat_penalty": 1}  # Ollama's own 1.1 would change even greedy answers
    for name in "temperature", "top_p", "top_k", "min_p":
        if isinstance(value := getattr(renderer.generation_config, name, None), int | float):
            settings[name] = value  # type: ignore[assignment]
    stops = [renderer.decode([token], special=True) for token in renderer.stop_ids]
    lines = [f"FROM ./{weights}", f'TEMPLATE """{template.strip()}"""']
    lines += [f"PARAMETER {name} {value}" for name, value in settings.items()]
    lines += [f'PARAMETER stop "{s}"' for s in stops if s.isprintable() and s and '"' not in s]
    return "\n".join(lines) + "\n"


def _go_template(layout: Layout, system: str | None) -> str:
    kinds = dict.fromkeys(kind for _, kind in layout.gaps)
    roles = [role for role in _ROLES if role in kinds]
    is_last, is_first = "eq (len (slice $.Messages $index)) 1", 'eq $last "start"'
    fillings = {
        "DEFAULT_SYSTEM": _quoted(system or ""),
        "OPENING": is_last if layout.has_late_system else is_first,
        "OFFERS": _OFFERS if layout.has_tools else "",
        "HAS_TEXT": "or .Content (not .ToolCalls)" if layout.has_tools else "true",
        "ROLES": "".join(_ROLE.replace("KIND", role) for role in roles).replace("else ", "", 1),
        "CALLS": _CALLS if layout.has_tools else "",
    }
    text = re.sub("|".join(fillings), lambda match: fillings[match[0]], _BODY)
    for role in roles:
        shown = 'template "trim" .' if role in layout.trimmed else "."
        text += f"\n{_actions(f'define {_quoted(role)}', shown, 'end')}"
    text += "".join(_gaps_before(kind, layout) for kind in kinds)
    return text + _TRIM * bool(layout.trimmed) + _TOOL_HELPERS * layout.has_tools


def _gaps_before(kind: str, layout: Layout) -> str:
    gaps = {before: text for (before, after), text in layout.gaps.items() if after == kind}
    usual = gaps.get(_USUALLY_AFTER.get(kind, ""), next(iter(gaps.values())))
    lines = [_actions(f'define "before {kind}"', f"$gap := {_quoted(usual)}")]
    lines += [
        "  " + _actions(f'if eq . "{before}"', f"$gap = {_quoted(text)}", "end")
        for before, text in gaps.items()
        if text != usual
    ]
    return "\n" + "\n".join([*lines, _actions("$gap", "end")])


def _call_hint(renderer: Renderer) -> str:
    """Never shown. Ollama looks for this branch to learn what starts a call in an answer."""
    template = renderer.template
    _, answer = template.turn(template.prepare([QUESTION, CALL], [TOOL]), tools=[TOOL])
    tag = answer.partition("{")[0].strip().rpartition("\n")[2].replace('"', "")
    return f"\n{_actions('if and false .ToolCalls')}{tag}{_actions('end')}"


def _actions(*actions: str) -> str:
    return "".join(f"{{{{- {action} }}}}" for action in actions)


def _quoted(text: str) -> str:
    """With no quote mark inside, which could end the template, and nothing that Ollama drops."""
    escapes = {"\n": "\\n", "\\": "\\\\", '"': "\\x22"}
    shown = (escapes.get(c, c if c.isprintable() else f"\\U{ord(c):08x}") for c in text)
    return f'"{"".join(shown)}"'

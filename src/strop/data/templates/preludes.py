"""Jinja that goes before a template, and rewrites messages which that has no place for.

A prelude is saved with the model, so every runtime that reads the template gets the same format.
It leaves all other conversations as they are.
"""

from typing import NamedTuple


class Prelude(NamedTuple):
    lack: str  # what the template has no place for
    remedy: str
    jinja: str


_TOOL_LIST = r"""
{%- if tools %}
  {%- set offer = namespace(text='You can call these functions:\n<tools>\n') %}
  {%- for tool in tools %}{% set offer.text = offer.text + (tool | tojson) + '\n' %}{% endfor %}
  {%- set offer.text = offer.text + '</tools>HOW' %}
  {%- if messages[0].role == 'system' %}
    {%- set offer.text = messages[0].content + '\n\n' + offer.text %}
    {%- set messages = messages[1:] %}
  {%- endif %}
  {%- set messages = [{'role': 'system', 'content': offer.text}] + messages %}
{%- endif %}"""
_HOW_TO_CALL = (
    r"\nTo call one, write its name and arguments as JSON, in this form:\n<tool_call>\n"
    r'{"name": "...", "arguments": {...}}\n</tool_call>'
)
_CALLS = r"""
{%- set chat = namespace(messages=[], text='') %}
{%- for message in messages %}
  {%- if message.tool_calls is defined and message.tool_calls %}
    {%- set chat.text = message.content or '' %}
    {%- for call in message.tool_calls %}
      {%- set call = call.function if call.function is defined else call %}
      {%- set arguments = call.arguments if call.arguments is string else call.arguments | tojson %}
      {%- set chat.text = chat.text + ('\n' if chat.text else '') + '<tool_call>\n{"name": '
          + (call.name | tojson) + ', "arguments": ' + arguments + '}\n</tool_call>' %}
    {%- endfor %}
    {%- set chat.messages = chat.messages + [{'role': 'assistant', 'content': chat.text}] %}
  {%- elif message.role == 'tool' %}
    {%- set chat.text = '<tool_response>\n' + message.content + '\n</tool_response>' %}
    {%- if not loop.first and messages[loop.index0 - 1].role == 'tool' %}
      {%- set chat.text = chat.messages[-1].content + '\n' + chat.text %}
      {%- set chat.messages = chat.messages[:-1] %}
    {%- endif %}
    {%- set chat.messages = chat.messages + [{'role': 'user', 'content': chat.text}] %}
  {%- else %}
    {%- set chat.messages = chat.messages + [message] %}
  {%- endif %}
{%- endfor %}
{%- set messages = chat.messages %}"""
_SYSTEM = r"""
{%- if messages[0].role == 'system' and messages | length > 1 and messages[1].role == 'user' %}
  {%- set joined = messages[0].content + '\n\n' + messages[1].content %}
  {%- set messages = [{'role': 'user', 'content': joined}] + messages[2:] %}
{%- endif %}"""
# For templates of models that also see images, and read only lists of parts.
TEXT_AS_PARTS = r"""
{%- set parts = namespace(messages=[]) %}
{%- for message in messages %}
  {%- set text = message.content %}
  {%- set content = [{'type': 'text', 'text': text}] if text is string else text %}
  {%- set parts.messages = parts.messages + [{'role': message.role, 'content': content}] %}
{%- endfor %}
{%- set messages = parts.messages %}
""".lstrip()

_HERMES = "Hermes-style <tool_call> tags"
TOOLS = Prelude("tools", _HERMES, _TOOL_LIST.replace("HOW", _HOW_TO_CALL) + _CALLS)
CALLS = Prelude("tool calls", _HERMES, _CALLS)
TOOL_LIST = Prelude("a list of tools", "the system message", _TOOL_LIST.replace("HOW", ""))
SYSTEM = Prelude("a system message", "the start of the first user message", _SYSTEM)

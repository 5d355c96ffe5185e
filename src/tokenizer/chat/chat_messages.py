"""Brings the conversations of a row, in any of their published forms, into transformers' form."""

import ast
import contextlib
import json
import re
from typing import Any

from chat_sandbox import Message, RefusalError

ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
} | {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
STRING_OR_GAP = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|(?<=\})\s+(?=\{)""")


def from_python_notation(text: str) -> Any:
    """pandas writes this into CSV. `datasets` does too, but without commas between the items."""
    with_commas = STRING_OR_GAP.sub(lambda match: match[1] or ",", text)
    return json.loads(json.dumps(ast.literal_eval(with_commas)))


def decoded(value: Any, name: str) -> Any:
    """Tables often hold a list or an object as text. weft sends {"cell": text} if it can tell."""
    if isinstance(value, dict) and value.keys() == {"cell"}:
        value = value["cell"]
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return from_python_notation(value)
        raise RefusalError(
            f'"{name}" holds text that is not JSON ({error}). '
            "Save the rows as Parquet or JSON Lines, which keep lists as they are."
        ) from None


def text_of(content: Any, role: str) -> Any:
    is_list = isinstance(content, list)
    if is_list and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        texts = [part.get("text") for part in content]
        if all(isinstance(text, str) for text in texts):
            return "".join(texts)
    if isinstance(content, str) or role in ("tool", "ipython"):
        return content
    raise RefusalError(
        f"the content of a message from {role} is not text, and weft takes no other."
    )


def message_of(given: Any, name: str) -> Message:
    given = decoded(given, name)
    if not isinstance(given, dict):
        raise RefusalError(f'each item of "{name}" must be an object with "role" and "content".')
    names = {"role": "role", "from": "role", "content": "content", "value": "content"}
    message: dict[Any, Any] = {
        names.get(key.strip().lower(), key): value
        for key, value in given.items()
        if value is not None and (key, value) != ("tool_calls", [])
    }
    speaker = message.get("role")
    if not isinstance(speaker, str):
        raise RefusalError(
            f'a message of "{name}" needs "role" and "content", or "from" and "value". '
            f"This one has {json.dumps(list(given))[:200]}."
        )
    speaker = speaker.strip().lower()
    if speaker not in ROLES:
        raise RefusalError(
            f"a message has the role {json.dumps(speaker)[:60]}. "
            "Rename it to system, user, assistant or tool."
        )
    message["role"] = ROLES[speaker]
    if speaker == "function_call":
        calls = decoded(message.pop("content", None), "function_call")
        message["tool_calls"] = [
            {"type": "function", "function": call}
            for call in (calls if isinstance(calls, list) else [calls])
        ]
    if "tool_calls" in message:
        message["tool_calls"] = list_of(message["tool_calls"], "tool_calls")
    if "content" in message:
        message["content"] = text_of(message["content"], message["role"])
    elif not message.keys() & {"tool_calls", "reasoning_content", "thinking"}:
        raise RefusalError(
            f'a message of "{name}" has no "content". It has {json.dumps(list(message))[:200]}.'
        )
    return message


def list_of(value: Any, name: str) -> list[Any]:
    items = decoded(value, name)
    if not isinstance(items, list):
        is_column = isinstance(items, dict) and "0" in items
        cure = ' In pandas, save with orient="records".' if is_column else ""
        raise RefusalError(f'"{name}" must be a list.{cure}')
    return [decoded(item, name) for item in items]


def turns_of(row: dict[str, Any], name: str, speaker: str | None = None) -> list[Message]:
    """With a `speaker`, a text is one message of that role."""
    value = row.get(name, [])
    if speaker and isinstance(value, str):
        return [{"role": speaker, "content": value}]
    return [message_of(item, name) for item in list_of(value, name)]


def with_system(row: dict[str, Any], messages: list[Message]) -> list[Message]:
    if not row.get("system") or (messages and messages[0]["role"] == "system"):
        return messages
    return [{"role": "system", "content": text_of(row["system"], "system")}, *messages]


def settings_of(row: dict[str, Any]) -> dict[str, Any]:
    """The variables that the row gives the template."""
    settings = decoded(row.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(settings, dict):
        raise RefusalError('"chat_template_kwargs" must be an object.')
    tools = list_of(row.get("tools") or [], "tools")
    # Llama's template explains tools even for an empty list, so that counts as none.
    return {"tools": tools or None} | {k: v for k, v in settings.items() if v is not None}


def pair_of(row: dict[str, Any]) -> tuple[list[Message], list[Message], list[Message]]:
    """The prompt and its two continuations, which may each repeat the prompt."""
    prompt = turns_of(row, "prompt", "user")
    chosen, rejected = (turns_of(row, name, "assistant") for name in ("chosen", "rejected"))
    if not chosen or not rejected:
        raise RefusalError('"chosen" and "rejected" each need a message.')
    if not prompt or chosen[0]["role"] in ("system", "user"):
        shared, most = 0, min(len(chosen), len(rejected)) - 1
        while shared < most and chosen[shared] == rejected[shared]:
            shared += 1
        if shared > 0:
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    if not prompt:
        raise RefusalError('the pair has no "prompt", and its two sides do not begin alike.')
    return with_system(row, prompt), chosen, rejected

"""Turns one row of data into a chat: rows of `messages`, ShareGPT's and Alpaca's layouts, and prompts."""

import json
from collections.abc import Collection, Mapping

Message = dict[str, object]
"""Its `role`, its `content`, and whatever else the row gave, such as calls of tools."""
Chat = list[Message]
Tools = list[Mapping[str, object]]
"""The JSON schema of each function that the model may call."""
Row = Mapping[str, object]
"""By keys in lower case."""

_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt")
_CONTEXTS = ("input", "context")  # Alpaca's and Dolly's
_REPLIES = ("output", "response", "completion")
_SYSTEM_PROMPTS = ("system", "system_prompt")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation"), "tool"),
}
_MOST_CHARACTERS_SHOWN = 40


class LayoutError(ValueError):
    """A row is no chat. The message completes a sentence that begins with the row's place."""


def with_plain_keys(row: Mapping[object, object]) -> dict[str, object]:
    """Return the row with its keys in lower case, and without spaces at either end."""
    return {str(key).strip().lower(): value for key, value in row.items()}


def has_turns(keys: Collection[str]) -> bool:
    """Tell whether rows with these plain keys hold lists of messages, which can be nothing but chats."""
    return any(key in keys for key in _TURNS)


def has_prompts(keys: Collection[str]) -> bool:
    """Tell whether rows with these plain keys hold prompts, with or without replies."""
    return any(key in keys for key in _PROMPTS)


def chat_of(row: Row) -> Chat:
    """Read a row in any of the layouts. One that holds nothing gives an empty chat.

    Raises:
        LayoutError: If its messages are malformed, or none is the user's.
    """
    turns = _first(row, _TURNS)
    chat = _messages(_parsed(turns)) if turns else _prompt_and_reply(row)
    if not chat:
        return []
    if all(message["role"] != "user" for message in chat):
        raise LayoutError("has no message from the user")
    system_prompt = _first(row, _SYSTEM_PROMPTS)
    if system_prompt and chat[0]["role"] != "system":
        return [{"role": "system", "content": _text(system_prompt)}, *chat]
    return chat


def tools_of(row: Row) -> Tools:
    """Read the tools that a row offers the model, if any.

    Raises:
        LayoutError: If they are malformed.
    """
    tools = _parsed(row.get("tools") or [], "tools")
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise LayoutError("has tools that are not a list of objects")
    return tools


def _first(row: Row, keys: tuple[str, ...]) -> object:
    return next((row[key] for key in keys if row.get(key)), None)


def _parsed(cell: object, what: str = "messages") -> object:
    """A table's cell gives a nested value as JSON."""
    if not isinstance(cell, str):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        raise LayoutError(f"has {what} that are not JSON ({cell[:_MOST_CHARACTERS_SHOWN]!r})") from None


def _holds_messages(value: object) -> bool:
    """Whether a prompt or a reply is itself a list of messages, as in TRL's conversational layout."""
    if isinstance(value, str):
        return value.startswith('[{"') and '"role"' in value
    return isinstance(value, list)


def _prompt_and_reply(row: Row) -> Chat:
    prompt = _first(row, _PROMPTS)
    if not prompt:
        return []
    chat: Chat
    if _holds_messages(prompt):
        chat = _messages(_parsed(prompt))
    else:
        parts = [_text(part) for part in (prompt, _first(row, _CONTEXTS)) if part]
        chat = [{"role": "user", "content": "\n\n".join(parts)}]

    reply = _first(row, _REPLIES)
    if _holds_messages(reply):
        chat += _messages(_parsed(reply))
    elif reply:
        chat.append({"role": "assistant", "content": _text(reply)})
    return chat


def _messages(turns: object) -> Chat:
    if not isinstance(turns, list | tuple) or not all(isinstance(turn, Mapping) for turn in turns):
        raise LayoutError("has messages that are not a list of objects")
    return [_message(with_plain_keys(turn)) for turn in turns]


def _message(turn: dict[str, object]) -> Message:
    speaker = turn.get("role", turn.get("from"))
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise LayoutError(f"has a message whose role is {str(speaker)[:_MOST_CHARACTERS_SHOWN]!r}")
    if "content" not in turn and "value" not in turn and "tool_calls" not in turn:
        raise LayoutError("has a message without content")
    content = _text(turn.get("content", turn.get("value")))
    others = {key: value for key, value in turn.items() if key not in ("from", "value") and value is not None}
    return {**others, "role": role, "content": content}


def _text(content: object) -> str:
    """OpenAI's layout may give a content as a list of parts."""
    if content is None:
        return ""
    if not isinstance(content, list):
        return str(content).strip()
    texts = []
    for part in content:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            raise LayoutError("has a message with a part that is not text")
        texts.append(part["text"])
    return "".join(texts).strip()

"""A model's chat template. It is code, so only transformers runs it, in its sandbox."""

import os
from pathlib import Path
from typing import Protocol, cast

from bitwright.data.chat.layouts import Chat, Tools
from bitwright.data.libraries import quietly
from bitwright.data.text import tokenizer_files
from bitwright.data.text.tokenizer import local_path
from bitwright.support.hub import read_config

_WAY_OUT = "Check that the chat's roles come in an order that the model takes."


class _Renderer(Protocol):
    """The part of transformers' tokenizers that is used here."""

    def apply_chat_template(
        self, chat: Chat, /, *, tools: Tools | None, tokenize: bool, add_generation_prompt: bool
    ) -> str: ...

    def encode(self, text: str, /, *, add_special_tokens: bool) -> list[int]: ...

    def decode(self, ids: list[int], /, *, skip_special_tokens: bool) -> str: ...


def _folder_of(tokenizer: str | os.PathLike[str]) -> Path:
    return tokenizer_files.folder_of(local_path(tokenizer))


def has_chat_template(tokenizer: object) -> bool:
    """Tell whether the `tokenizer` option, which is a name, a loaded tokenizer or None, has a template."""
    if not isinstance(tokenizer, str | os.PathLike):
        return bool(getattr(tokenizer, "chat_template", None))
    folder = _folder_of(tokenizer)
    if (folder / "chat_template.jinja").is_file():
        return True
    return bool(read_config(folder / "tokenizer_config.json").get("chat_template"))


class ChatTemplate:
    """Lays chats out as the model was trained on them, and tokenizes them."""

    def __init__(self, tokenizer: object) -> None:
        """Load a tokenizer that `has_chat_template`.

        Raises:
            InputError: If transformers is not installed, or cannot load it.
        """
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = tokenizer_files.by_transformers(_folder_of(tokenizer), "a chat template")
        self._tokenizer = cast(_Renderer, tokenizer)

    def prompt_and_reply(
        self, chat: Chat, place: str = "a chat", tools: Tools | None = None
    ) -> tuple[list[int], list[int]]:
        """Tokenize a chat, which messages call `place`, with any tools that it offers the model.

        Returns:
            The tokens up to where the model begins its last reply; and those of that reply, with all that the
            template puts after it. A chat that does not end with a reply has none of the latter.

        Raises:
            InputError: If the template refuses the chat.
        """
        has_reply = chat[-1]["role"] == "assistant"
        with quietly(f"The model's chat template fails on {place}", _WAY_OUT):
            prompt = self._render(chat[:-1] if has_reply else chat, tools, opens_reply=True)
            reply = ""
            if has_reply:
                whole = self._render(chat, tools, opens_reply=False)
                # Some templates write a past reply otherwise than they open a new one.
                reply = whole.removeprefix(prompt) if whole.startswith(prompt) else str(chat[-1]["content"])
            return self._encode(prompt), self._encode(reply)

    def decode(self, ids: list[int]) -> str:
        """Return the text of these token ids, without special tokens."""
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def _render(self, chat: Chat, tools: Tools | None, opens_reply: bool) -> str:
        return self._tokenizer.apply_chat_template(
            chat, tools=tools or None, tokenize=False, add_generation_prompt=opens_reply
        )

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)  # the template writes those itself

"""Puts texts through a chat template, as sentence-transformers does for a model that asks for that."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol, cast

from bitwright.data.libraries import quietly
from bitwright.data.text import tokenizer_files
from bitwright.records.data_options import Config

# What a model's `processing_kwargs` may tell its template.
_TEMPLATE_SWITCHES = frozenset({"add_generation_prompt", "enable_thinking"})
_PAIR_ROLES = ("query", "document")
_UNLIKE_TEXTS = ("0", "1 2 3 4")  # what follows both alike is the template's own ending


class Prompt(NamedTuple):
    """What a model is told about a text."""

    text: str = ""
    task: str | None = None
    """`query` or `document`, in a search."""


class _Renderer(Protocol):
    """The part of transformers' tokenizers that is used here."""

    truncation_side: str

    def apply_chat_template(
        self, messages: list[dict[str, object]], /, **options: object
    ) -> Mapping[str, list[int]]: ...


def takes_messages(module: Config) -> bool:
    """Tell whether the settings of sentence-transformers' first module ask for the chat template."""
    modalities = module.get("modality_config")
    return isinstance(modalities, Mapping) and "message" in modalities


def template_switches(module: Config) -> Config | None:
    """Return the `processing_kwargs` that go to the template, or None if there are any others."""
    groups = module.get("processing_kwargs") or {}
    if not isinstance(groups, Mapping) or groups.keys() - {"chat_template"}:
        return None
    switches = groups.get("chat_template") or {}
    if not isinstance(switches, Mapping) or switches.keys() - _TEMPLATE_SWITCHES:
        return None
    return switches


class Messages:
    """A text is the user's message, a pair a query's and a document's, and a prompt the system's."""

    def __init__(self, folder: Path, module: Config) -> None:
        """Load the tokenizer of a model that `takes_messages`. Only transformers runs its template.

        Raises:
            InputError: If transformers is not installed, or cannot load it.
        """
        self._renderer = cast(_Renderer, tokenizer_files.by_transformers(folder, "a chat template"))
        self._switches = template_switches(module) or {}
        settings = module["modality_config"]["message"]
        self._has_parts = isinstance(settings, Mapping) and settings.get("format") == "structured"

    def encode(self, texts: list[str], prompt: Prompt, most: int) -> list[int]:
        """Tokenize one text or a pair. If that is cut to `most` tokens, it keeps the template's ending.

        Raises:
            InputError: If the template fails.
        """
        tokens = self._tokens(texts, prompt)
        if not most or len(tokens) <= most:
            return tokens
        if self._renderer.truncation_side == "left":
            return tokens[-most:]
        ending = self._ending(len(texts), prompt)[-most:]
        return tokens[: most - len(ending)] + ending

    def _ending(self, count: int, prompt: Prompt) -> list[int]:
        short, long = (self._tokens([text] * count, prompt) for text in _UNLIKE_TEXTS)
        for length, (one, other) in enumerate(zip(reversed(short), reversed(long), strict=False)):
            if one != other:
                return short[len(short) - length :]
        return []

    def _tokens(self, texts: list[str], prompt: Prompt) -> list[int]:
        roles = _PAIR_ROLES if len(texts) > 1 else ("user",)
        messages = [self._message(role, text) for role, text in zip(roles, texts, strict=True)]
        if prompt.text:
            messages.insert(0, self._message("system", prompt.text))
        variables = dict(self._switches)
        if prompt.task:
            variables["task"] = prompt.task
        with quietly("The model's chat template fails", "Give the token ids, in a .npz."):
            encoded = self._renderer.apply_chat_template(messages, return_dict=True, **variables)
        return list(encoded["input_ids"])

    def _message(self, role: str, text: str) -> dict[str, object]:
        content = [{"type": "text", "text": text}] if self._has_parts else text
        return {"role": role, "content": content}

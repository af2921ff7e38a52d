"""The samples of a chat model: chats, or windows of plain text whose ends stand for replies."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bitwright.data.chat.rows import ChatRow, Chats
from bitwright.data.chat.template import ChatTemplate
from bitwright.data.samples import SampleSet, Unit, alone
from bitwright.data.text.documents import Corpus
from bitwright.data.text.inputs import TokenInputs
from bitwright.data.text.survey import survey_texts
from bitwright.data.text.windows import window_samples
from bitwright.records import DataOptions, Signature
from bitwright.records.chat import MOST_REPLY_TOKENS, REPLY_LENGTH, end_tokens
from bitwright.support.errors import InputError
from bitwright.support.events import assume

# Chats are cut to so many tokens, unless the model takes fewer or the user names more. It bounds the time.
_MOST_TOKENS = 2048
_SCORED_SHARE_OF_WINDOW = 3 / 4  # of plain text. The rest is its prompt


def is_for_chats(signature: Signature) -> bool:
    """Tell whether a model's driver asks for chats."""
    return any(spec.name == REPLY_LENGTH for spec in signature.inputs)


def most_reply_tokens(most_tokens: int | None) -> int:
    """Return the longest reply in a chat that may have so many tokens. None is any number."""
    if most_tokens is None:
        return MOST_REPLY_TOKENS
    return min(MOST_REPLY_TOKENS, most_tokens // 2)


def _token_inputs(name: str, signature: Signature, data_options: DataOptions) -> TokenInputs:
    own_inputs = tuple(spec for spec in signature.inputs if spec.name != REPLY_LENGTH)
    return TokenInputs(name, replace(signature, inputs=own_inputs), data_options)


def _with_reply_length(unit: Unit, length: int) -> Unit:
    """It gets no bucket, and so runs alone."""
    return Unit({**unit.inputs, REPLY_LENGTH: np.array([length], np.int64)})


def _up_to_end(reply: list[int], ends: Sequence[int]) -> list[int]:
    for place, token in enumerate(reply):
        if token in ends:
            return reply[: place + 1]
    return reply


def _cut(prompt: list[int], most: int) -> list[int]:
    """Keep its end, and its first token, which attention leans on."""
    if len(prompt) <= most:
        return prompt
    return [prompt[0], *prompt[len(prompt) - most + 1 :]]


def _content(row: ChatRow) -> str:
    """What tells one sample from another."""
    return json.dumps([*row.chat, *row.tools], default=str)


def chat_samples(name: str, chats: Chats, signature: Signature, data_options: DataOptions) -> SampleSet:
    """Survey chats, which messages call `name`. Each is scored on its last reply.

    Raises:
        InputError: If a row is malformed, the template cannot be loaded, or an option does not apply.
    """
    if data_options.prompt:
        raise InputError("Chats take no --prompt. Give each a message with the role `system`.")
    if data_options.label_column:
        raise InputError("Chats have no labels. Leave out --label-column.")
    inputs = _token_inputs(name, signature, data_options)
    template = ChatTemplate(data_options.tokenizer)
    ends = end_tokens(data_options)
    most_tokens = data_options.max_length or min(inputs.limit or _MOST_TOKENS, _MOST_TOKENS)
    most_reply = most_reply_tokens(data_options.max_length or inputs.limit)
    assume("tokens", f"chats of up to {most_tokens:,}, scored on the first {most_reply} of the last reply")

    survey = survey_texts(map(_content, chats), most_tokens)

    def fetch(numbers: Sequence[int]) -> Iterator[tuple[int, Unit]]:
        wanted = set(numbers)
        for number, row in enumerate(chats):
            if number not in wanted:
                continue
            prompt, reply = template.prompt_and_reply(row.chat, row.place, row.tools)
            prompt = _cut(prompt, most_tokens - most_reply)
            reply = _up_to_end(reply, ends)[:most_reply]
            yield number, _with_reply_length(inputs.unit(prompt + reply[:-1], None, None), len(reply))

    return SampleSet(
        sizes=np.ones(len(survey.keys), np.int64),
        fingerprint=survey.fingerprint,
        fetch=fetch,
        collate=alone,
        notes=list(chats.notes),
        keys=survey.keys,
        length_limit=inputs.limit,
    )


def text_as_chats(name: str, corpus: Corpus, signature: Signature, data_options: DataOptions) -> SampleSet:
    """Cut plain text, which messages call `name`, into windows. The end of each is scored as a reply.

    Raises:
        InputError: If there is too little text, or an option does not apply.
    """
    inputs = _token_inputs(name, signature, data_options)
    windows = window_samples(name, corpus, inputs, data_options)
    most_reply = most_reply_tokens(data_options.max_length or inputs.limit)

    def fetch(numbers: Sequence[int]) -> Iterator[tuple[int, Unit]]:
        for number, unit in windows.fetch(numbers):
            length = unit.inputs["input_ids"].shape[1]
            reply_length = min(int(_SCORED_SHARE_OF_WINDOW * length), most_reply)
            yield number, _with_reply_length(unit, reply_length)

    return replace(windows, fetch=fetch, collate=alone)

"""Chats in each layout that people keep them in, and the long contexts that are made from them."""

import csv
import json

import numpy as np
import pytest

from bitwright import InputError
from bitwright.data.sources.chats import open_chats
from bitwright.data.stress.base import Use
from bitwright.data.stress.chats import LongChats
from bitwright.data.stress.sequences import Frame, Layout
from bitwright.records import Batch, DataOptions, Signature, TensorSpec
from bitwright.records.chat import REPLY_LENGTH, REPLY_LENGTH_SPEC

CHAT = [{"role": "user", "content": "Translate.\n\nÇa va?"}, {"role": "assistant", "content": "All well?"}]
ASKED, ANSWERED = (message["content"] for message in CHAT)
LAYOUTS = {
    "messages": {"messages": CHAT},
    "capitals": {
        "Messages": [{"Role": "User", "Content": ASKED}, {"Role": "ASSISTANT", "Content": ANSWERED}]
    },
    "parts": {"messages": [{"role": "user", "content": [{"type": "text", "text": ASKED}]}, CHAT[1]]},
    "sharegpt": {
        "id": 1,
        "conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": ANSWERED}],
    },
    "alpaca": {"instruction": "Translate.", "input": "Ça va?", "output": ANSWERED},
    "dolly": {"instruction": "Translate.", "context": "Ça va?", "response": ANSWERED},
    "completion": {"prompt": ASKED, "completion": ANSWERED},
    "trl": {"prompt": CHAT[:1], "completion": CHAT[1:]},
}


def read(source, **options):
    return [row.chat for row in open_chats(source, DataOptions(**options))]


def saved(rows, path):
    if path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1), "utf-8-sig")
    elif path.suffix == ".jsonl":
        path.write_text("\r\n\r\n".join(map(json.dumps, rows)), "utf-8")
    elif path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter=";")
            writer.writerow(rows[0])
            for row in rows:
                writer.writerow(cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values())
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("suffix", [None, ".jsonl", ".json", ".csv", ".parquet"])
def test_every_layout_gives_the_same_chats(layout, suffix, tmp_path):
    if (layout, suffix) == ("parts", ".parquet"):
        pytest.skip("a column of Parquet has one type")
    rows = [LAYOUTS[layout]] * 3
    source = saved(rows, tmp_path / f"chats{suffix}") if suffix else rows
    assert read(source) == [CHAT] * 3


def test_prompts_alone_a_system_column_and_bare_lists(tmp_path):
    path = saved([{"system": "Be brief.", "prompt": ASKED}, {"prompt": ""}], tmp_path / "prompts.jsonl")
    assert read(path) == read(tmp_path) == [[{"role": "system", "content": "Be brief."}, CHAT[0]]]
    assert read([CHAT, []]) == [CHAT]


def test_other_data_is_not_taken_for_chats(tmp_path):
    assert open_chats(saved([{"text": ASKED}], tmp_path / "texts.jsonl"), DataOptions()) is None
    assert open_chats([ASKED], DataOptions()) is None
    assert open_chats([{"input_ids": np.ones((1, 4))}], DataOptions()) is None
    prompts = saved([{"prompt": ASKED}], tmp_path / "prompts.jsonl")
    assert open_chats(prompts, DataOptions(text_column="prompt")) is None


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ("Hello", "are not JSON"),
        (["Hello"], "not a list of objects"),
        ([{"content": "Hello"}], "whose role is 'None'"),
        ([{"role": "user"}], "without content"),
        ([{"role": "user", "content": [{"type": "image"}]}], "not text"),
        (CHAT[1:], "no message from the user"),
    ],
)
def test_a_malformed_row_is_named(messages, complaint, tmp_path):
    path = saved([{"messages": CHAT}, {"messages": messages}], tmp_path / "chats.jsonl")
    with pytest.raises(InputError, match=f"row 3 .*{complaint}"):
        read(path)


def test_a_long_context_ends_with_a_whole_chat_and_keeps_its_reply():
    tokens = TensorSpec("input_ids", np.dtype(np.int64), ("batch", "tokens"))
    batches = []
    for number in range(1, 9):
        inputs = {"input_ids": np.full((1, 10 + number), number), REPLY_LENGTH: np.array([number])}
        batches.append(Batch(inputs, np.array([number])))
    layout = Layout.of(Signature((tokens, REPLY_LENGTH_SPEC), ()), batches[0])
    derived = LongChats(layout, Frame(), longest=200, least=40, batch_steps=15).derive(
        batches, Use.CHECK, 99, 0
    )

    assert max(batch.inputs["input_ids"].size for batch in derived) == 200
    assert len(derived) == len(batches)
    for batch in derived:
        (number,) = batch.inputs[REPLY_LENGTH]
        assert (batch.inputs["input_ids"][0, -10 - number :] == number).all()

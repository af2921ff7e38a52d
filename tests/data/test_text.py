import csv
import io
import json
import warnings

import numpy as np
import pytest
from data.samples import (
    ENCODER,
    VOCABULARY,
    bert_folder,
    ids_of,
    in_order,
    read,
    sample_set,
    sentences,
    spec,
    takes,
)

from bitwright import BitwrightWarning, InputError
from bitwright.data.labels import encode_labels

TEXTS = sentences(40)
LABELS = [number % 2 for number in range(40)]
WANTED = [[2, *ids_of(text), 3] for text in TEXTS]


@pytest.fixture
def bert(tmp_path):
    return bert_folder(tmp_path / "bert")


def tokens(batches):
    pairs = zip(in_order(batches, "input_ids"), in_order(batches, "attention_mask"), strict=True)
    return [ids[mask == 1].tolist() for ids, mask in pairs]


def table(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("end", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n \r\n", "utf-16"), ("\r", "cp1252")]
)
def test_lines_however_they_were_saved(end, encoding, bert, tmp_path):
    (tmp_path / "d.TXT").write_bytes(end.join(TEXTS).encode(encoding))
    batches = read(tmp_path / "d.TXT", ENCODER, tokenizer=bert)
    assert tokens(batches) == WANTED
    assert all((batch.mask == (batch.inputs["input_ids"] != 0)).all() for batch in batches)


@pytest.mark.parametrize("name", ["d.txt", "d.csv"])
def test_an_encoding_is_named_once_unless_it_was_given(name, bert, tmp_path):
    (tmp_path / name).write_text("\n".join(["text", *TEXTS]).replace(",", "."), "cp1252")
    with pytest.warns(BitwrightWarning, match=f"{name} as cp1252") as caught:
        guessed = tokens(read(tmp_path / name, ENCODER, tokenizer=bert))
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        assert tokens(read(tmp_path / name, ENCODER, tokenizer=bert, encoding="latin-1")) == guessed


ROWS = list(zip(TEXTS, LABELS, strict=True))
TABLES = {
    "named.csv": table([("text", "label"), *ROWS]),
    "titled.csv": "Reviews\n\n" + table([("Review", "Stars"), *ROWS], ";") + ";\n",
    "bare.tsv": table(ROWS, "\t"),
    "words.csv": table(
        [("id", "Body", "LABEL"), *((f"a{n}", t, ("Bad", "good")[n % 2]) for n, t in enumerate(TEXTS))]
    ),
    "rows.jsonl": "\n".join(json.dumps({"text": text, "label": label}) for text, label in ROWS),
}


@pytest.mark.parametrize("name", TABLES)
def test_columns_are_guessed_where_one_choice_makes_sense(name, bert, tmp_path):
    (tmp_path / name).write_text(TABLES[name], "utf-8")
    batches = read(tmp_path / name, ENCODER, tokenizer=bert, class_names=["BAD", "GOOD"])
    assert (tokens(batches), in_order(batches)) == (WANTED, LABELS)


def test_pairs_must_be_named_and_get_segments(bert, tmp_path):
    pairs = list(zip(TEXTS, reversed(TEXTS), strict=True))
    (tmp_path / "d.csv").write_text(table([("left", "right"), *pairs]), "utf-8")
    with pytest.raises(InputError, match=r"'left', 'right'.*--text-column"):
        read(tmp_path / "d.csv", ENCODER, tokenizer=bert)
    for batches in (
        read(tmp_path / "d.csv", ENCODER, tokenizer=bert, text_column=["Left", "right"]),
        read(iter(pairs), ENCODER, tokenizer=bert),
    ):
        assert tokens(batches)[0] == WANTED[0] + WANTED[-1][1:]
        assert in_order(batches, "token_type_ids")[0].sum() == len(WANTED[-1]) - 1


def test_lengths_and_batches_that_the_model_fixes(bert):
    signature = takes(spec("input_ids", 5, 8, dtype=np.int32), spec("attention_mask", 5, 8, dtype=np.int32))
    batches = read(TEXTS, signature, tokenizer=bert)
    assert {(batch.inputs["input_ids"].shape, batch.inputs["input_ids"].dtype.name) for batch in batches} == {
        ((5, 8), "int32")
    }
    assert tokens(batches) == [[*ids[:-1][:7], 3] for ids in WANTED]


def test_without_a_mask_nothing_is_padded(bert):
    batches = read(TEXTS, takes(spec("input_ids", "N", "T", dtype=np.int64)), tokenizer=bert)
    assert [row.tolist() for row in in_order(batches, "input_ids")] == WANTED


def test_a_long_text_is_cut_at_the_models_limit(tmp_path):
    bert = bert_folder(tmp_path / "bert", model_max_length=512)
    assert len(tokens(read([*TEXTS, "w1 " * 900], ENCODER, tokenizer=bert))[-1]) == 512


def test_a_decoder_reads_windows_of_the_running_text(bert, tmp_path):
    text = "\n".join(sentences(2000))
    (tmp_path / "d.txt").write_text(text, "utf-8")
    cache = spec("past_key_values.0.key", "N", 2, "P", 4)
    decoder = takes(*ENCODER.inputs[:2], cache, gives=[spec("logits", "N", "T", len(VOCABULARY))])
    batches = read(tmp_path / "d.txt", decoder, tokenizer=bert)
    windows = np.array(in_order(batches, "input_ids"))
    assert windows.shape == (len(ids_of(text)) // 127, 128)
    assert set(windows[:, 0]) == {2}
    assert windows[:, 1:].reshape(-1).tolist() == ids_of(text)[: 127 * len(windows)]
    assert batches[0].inputs[cache.name].shape == (8, 2, 0, 4)
    with pytest.raises(InputError, match="too short"):
        read(TEXTS[:10], decoder, tokenizer=bert)


def test_equal_texts_share_a_key_and_a_querys_pairs_a_group(bert):
    texts = sample_set(["w1", "w2", "w1"], ENCODER, tokenizer=bert)
    assert (texts.keys[0] == texts.keys[2] != texts.keys[1], texts.groups) == (True, None)
    pairs = sample_set([("w1", "w2"), ("w1", "w3"), ("w2", "w1"), ("w1", "w2")], ENCODER, tokenizer=bert)
    assert (pairs.keys == pairs.keys[0]).tolist() == [True, False, False, True]
    assert (pairs.groups == pairs.groups[0]).tolist() == [True, True, False, True]
    decoder = takes(*ENCODER.inputs[:2], gives=[spec("logits", "N", "T", 99)])
    decoder = takes(*decoder.inputs, spec("past.0", "N", 2, "P", 4), gives=decoder.outputs)
    windows = sample_set(["w1 w2 w3 w4 w5 w6"] * 3, decoder, tokenizer=bert, max_length=4)
    assert (windows.keys == windows.keys[0]).tolist() == [True, False] * 3


def test_a_label_of_minus_one_is_not_mistaken_for_a_missing_one():
    np.testing.assert_array_equal(encode_labels(["-1", "", "1"], ()), [-1, np.nan, 1])
    np.testing.assert_array_equal(encode_labels(["0", "", "1"], ()), [0, -1, 1])


def test_refusals(bert, tmp_path):
    (tmp_path / "d.txt").write_text("\n".join(TEXTS), "utf-8")
    (tmp_path / "empty.txt").write_text("\n\n")
    (tmp_path / "tokenizer.json").write_text('{"model": 3}')
    for name, signature, tokenizer, message in (
        ("d.txt", ENCODER, None, "--tokenizer"),
        ("d.txt", ENCODER, tmp_path / "tokenizer.json", "not a tokenizer.json"),
        ("d.txt", ENCODER, tmp_path / "missing.json", "no tokenizer"),
        ("d.txt", takes(*ENCODER.inputs, spec("pixel_values", "N", 3)), bert, "pixel_values"),
        ("empty.txt", ENCODER, bert, "empty"),
    ):
        with pytest.raises(InputError, match=message):
            read(tmp_path / name, signature, tokenizer=tokenizer)


@pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning")
@pytest.mark.parametrize("name", ["named.csv", "rows.jsonl"])
def test_damaged_tables_raise_only_our_errors(name, bert, tmp_path):
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(60):
        damaged = bytearray(TABLES[name].encode())
        for place in rng.integers(0, len(damaged), rng.integers(1, 4)):
            damaged[place] = rng.choice(list(b'\0\n",;{\\\xffe9'))
        (tmp_path / name).write_bytes(damaged)
        try:
            outcomes.add(bool(read(tmp_path / name, ENCODER, tokenizer=bert)))
        except InputError:
            outcomes.add(False)
    assert outcomes == {True, False}

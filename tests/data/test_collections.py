"""Search collections and questions on passages, in the layouts that they are published in."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from data.samples import ENCODER, VOCABULARY, bert_folder, read, sentences, spec, takes

from bitwright import InputError
from bitwright.data.split import open_data
from bitwright.records import DataOptions

EMBEDDER = takes(*ENCODER.inputs, gives=[spec("last_hidden_state", "N", "T", 8)])
RERANKER = takes(*ENCODER.inputs, gives=[spec("logits", "N", 1)])
READER = takes(*ENCODER.inputs, gives=[spec(f"{end}_logits", "N", "T") for end in ("start", "end")])
TEXTS = sentences(100)
QUERIES, DOCUMENTS = TEXTS[:20], TEXTS[20:]
RELEVANT = [(query, 3 * query + step, 2 - step) for query in range(20) for step in range(3)]


@pytest.fixture
def bert(tmp_path):
    return bert_folder(tmp_path / "bert")


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".tsv":
        path.write_text("\n".join("\t".join(map(str, row)) for row in [rows[0], *map(dict.values, rows)]))
    else:
        path.write_text("\n".join(map(json.dumps, rows)))


def collection(folder, files, id_name="_id", columns=("query-id", "corpus-id", "score"), order=1):
    documents, queries, judgments = (folder / name for name in files)
    halves = [text.split(" ", 1) for text in DOCUMENTS]
    rows = [{id_name: f"d{at}", "title": title, "text": text} for at, (title, text) in enumerate(halves)]
    write_rows(documents, rows[::order])
    write_rows(queries, [{id_name: at, "text": text} for at, text in enumerate(QUERIES)][::order])
    write_rows(judgments, [dict(zip(columns, (q, f"d{d}", gain), strict=True)) for q, d, gain in RELEVANT])
    return folder


BEIR = ("corpus.jsonl", "queries.jsonl", "qrels/test.tsv")


def spelled(batches):
    """Each sample's words and label, by its place."""
    return {
        int(place): (" ".join(VOCABULARY[x] for x in ids[real][1:-1]), label)
        for batch in batches
        for place, ids, real, label in zip(
            batch.ids, batch.inputs["input_ids"], batch.mask, batch.label, strict=True
        )
    }


@pytest.mark.parametrize(
    "layout",
    [
        {"files": BEIR},
        {"files": BEIR, "order": -1},
        {
            "files": ("Docs.JSONL", "queries.tsv", "qrels.tsv"),
            "id_name": "ID",
            "columns": ("QID", "doc_id", "rel"),
        },
        {"files": ("corpus/corpus-00000-of-00001.parquet", "queries/train-0.parquet", "qrels/dev.jsonl")},
    ],
)
def test_a_collection_gives_queries_and_documents_with_their_judgments(layout, bert, tmp_path):
    with open_data(collection(tmp_path / "c", **layout), EMBEDDER, DataOptions(tokenizer=bert), 0) as split:
        held_out = spelled(split.held_out)
        samples = spelled(split.calibration) | held_out
    assert {text for text, label in samples.values() if label["is_query"]} == set(QUERIES)
    assert {text for text, label in samples.values() if not label["is_query"]} == set(DOCUMENTS)
    found = {
        (text, samples[place][0], gain)
        for text, label in samples.values()
        for place, gain in zip(label["documents"], label["gains"], strict=True)
        if gain
    }
    assert found == {(QUERIES[q], DOCUMENTS[d], gain) for q, d, gain in RELEVANT if gain}
    wanted = [place for _, label in held_out.values() for place in label["documents"] if place >= 0]
    assert wanted
    assert set(wanted) <= set(held_out)


def test_queries_and_documents_each_get_their_own_prompt(bert, tmp_path):
    prompts = {"prompts": {"query": "w1 w1 ", "passage": "w2 w2 "}}
    (bert / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    samples = spelled(read(collection(tmp_path / "c", BEIR), EMBEDDER, tokenizer=bert)).values()
    assert {(text[:5], bool(label["is_query"])) for text, label in samples} == {
        ("w1 w1", True),
        ("w2 w2", False),
    }


def test_a_reranker_gets_pairs_with_their_gains(bert, tmp_path):
    batches = read(collection(tmp_path / "c", BEIR), RERANKER, tokenizer=bert)
    gains = dict(spelled(batches).values())
    assert len(gains) == 16 * len(QUERIES)
    wanted = {f"{QUERIES[q]} [SEP] {DOCUMENTS[d]}": gain for q, d, gain in RELEVANT if gain}
    assert {pair: gain for pair, gain in gains.items() if gain} == wanted


def test_judgments_that_match_nothing_are_refused(bert, tmp_path):
    folder = collection(tmp_path / "c", BEIR)
    write_rows(folder / BEIR[2], [{"query-id": "q0", "corpus-id": "d0", "score": 1}] * 2)
    with pytest.raises(InputError, match="names both a query and a document"):
        read(folder, EMBEDDER, tokenizer=bert)
    write_rows(folder / BEIR[0], [{"_id": 1, "body": "w1"}])
    with pytest.raises(InputError, match="no column of texts"):
        read(folder, EMBEDDER, tokenizer=bert)


PASSAGES = DOCUMENTS[:10]
ROWS = [
    {"id": str(at), "context": PASSAGES[at % 10], "question": question, "answers": {"text": ["w1", "w2 w3"]}}
    for at, question in enumerate(TEXTS[:40])
]


def squad(path):
    answers = [{"text": "w1", "answer_start": 0}, {"text": "w2 w3", "answer_start": 3}]
    paragraphs = [
        {"context": passage, "qas": [{"question": x["question"], "answers": answers} for x in ROWS[at::10]]}
        for at, passage in enumerate(PASSAGES)
    ]
    path.write_text(
        json.dumps({"version": "1.1", "data": [{"paragraphs": paragraphs}]}, indent=1), "utf-8-sig"
    )


@pytest.mark.parametrize("name", ["squad.json", "rows.json", "rows.jsonl", "rows.parquet"])
def test_questions_come_with_their_passages_and_answers(name, bert, tmp_path):
    path = tmp_path / name
    squad(path) if name == "squad.json" else write_rows(path, ROWS)
    with open_data(path, READER, DataOptions(tokenizer=bert), 0) as split:
        sides = [spelled(part).values() for part in (split.calibration, split.held_out)]
    wanted = {(f"{row['question']} [SEP] {row['context']}", "w1\nw2 w3") for row in ROWS}
    assert {sample for side in sides for sample in side} == wanted
    first, last = ({text.split(" [SEP] ")[1] for text, _ in side} for side in sides)
    assert first.isdisjoint(last)


@pytest.mark.parametrize(("content", "message"), [('{"data": [', "not valid JSON"), ("[1]", "no questions")])
def test_other_json_is_refused(content, message, bert, tmp_path):
    (tmp_path / "d.json").write_text(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "d.json", READER, tokenizer=bert)


def test_labels_that_are_answers_are_kept_from_other_models(bert, tmp_path):
    write_rows(tmp_path / "rows.jsonl", ROWS)
    assert not np.any(
        [batch.label is not None for batch in read(tmp_path / "rows.jsonl", RERANKER, tokenizer=bert)]
    )


def test_judgments_as_a_spreadsheet_saves_them(tmp_path, bert):
    files = ("corpus.jsonl", "queries.jsonl", "qrels/test.tsv")
    clean = collection(tmp_path / "clean", files)
    saved = collection(tmp_path / "saved", files)
    rows = [{"Query Id": float(q), "Corpus Id": f"d{d}", "Score": float(gain)} for q, d, gain in RELEVANT]
    write_rows(saved / files[2], rows)
    wanted, found = (read(folder, EMBEDDER, tokenizer=bert) for folder in (clean, saved))
    assert [batch.label.tobytes() for batch in found] == [batch.label.tobytes() for batch in wanted]

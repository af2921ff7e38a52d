"""The tokens that a model is measured on, against transformers' tokenizers and models."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from data.samples import ENCODER, VOCABULARY, bert_folder, ids_of, in_order, read, sentences, spec, takes
from models.tiny import TEXT, edit, m2m_tokenizer, marian_tokenizer, put

from bitwright import InputError
from bitwright.data.text.tokenizer import Tokenizer
from bitwright.data.text.tokenizer_files import describe, length_limit, position_limit
from bitwright.sources.folder import companions
from bitwright.support import events

pytestmark = pytest.mark.filterwarnings("ignore:The longest text")

TEXTS = sentences(40)
ODD = ["W1 Café, w2w3 [MASK] <new> 中文 w4.", "w1  W2\tcafe <s> w5"]


@pytest.fixture
def light(monkeypatch):
    monkeypatch.setattr("bitwright.data.text.tokenizer_files.installed", lambda name: False)


def padding(folder, signature=ENCODER):
    batches = read(TEXTS, signature, tokenizer=folder)
    return {
        int(x) for batch in batches for x in batch.inputs["input_ids"][batch.inputs["attention_mask"] == 0]
    }


def test_padding_is_what_the_model_knows_as_such_or_there_is_none(tmp_path):
    assert padding(bert_folder(tmp_path)) == {0}
    put(tmp_path / "tokenizer.json", json.loads(json.dumps(describe(tmp_path)).replace("[PAD]", "zero")))
    assert padding(tmp_path) == set()
    edit(tmp_path / "tokenizer_config.json", pad_token={"content": "[MASK]"})
    assert padding(tmp_path) == {4}
    put(tmp_path / "config.json", {"architectures": ["GPT2ForSequenceClassification"]})
    assert padding(tmp_path) == set()
    edit(tmp_path / "config.json", pad_token_id=1)
    assert padding(tmp_path) == {1}
    edit(tmp_path / "tokenizer_config.json", padding_side="left")
    assert padding(tmp_path) == set()
    fixed = takes(*(spec(x.name, "N", 20, dtype=np.int64) for x in ENCODER.inputs))
    row, ids = in_order(read(TEXTS, fixed, tokenizer=tmp_path), "input_ids")[0], [2, *ids_of(TEXTS[0]), 3]
    assert row.tolist() == [1] * (20 - len(ids)) + ids


def test_a_text_is_cut_on_the_tokenizers_side_and_that_is_said(tmp_path):
    bert_folder(tmp_path, truncation_side="left", model_max_length=5)
    (tmp_path / "d.csv").write_text(
        "Review,Stars\n" + "".join(f"{'w1 ' * 999}w{n} w3 w4,{n % 2}\n" for n in range(40))
    )
    with events.listening(None):
        rows = in_order(read(tmp_path / "d.csv", ENCODER, tokenizer=tmp_path), "input_ids")
        assert events.assumptions() == {
            "columns": "text 'Review'; label 'Stars'",
            "tokens": "the last 5 of each text, the model's limit",
        }
    assert rows[7].tolist() == [2, *ids_of("w7 w3 w4"), 3]


def test_the_limit_leaves_out_unused_positions_and_follows_a_sentence_model(tmp_path):
    put(
        tmp_path / "config.json", {"model_type": "roberta", "max_position_embeddings": 514, "pad_token_id": 1}
    )
    assert length_limit(tmp_path) == 512
    put(tmp_path / "tokenizer_config.json", {"model_max_length": 128})
    put(tmp_path / "sentence_bert_config.json", {"max_seq_length": 256})
    assert length_limit(tmp_path) == 256


def test_a_sentence_model_may_lower_the_case(tmp_path):
    assert Tokenizer(bert_folder(tmp_path, do_lower_case=False)).encode("W1")[0] == [2, 1, 3]
    put(tmp_path / "sentence_bert_config.json", {"do_lower_case": True})
    assert Tokenizer(tmp_path).encode("W1")[0] == [2, *ids_of("w1"), 3]


BEYOND = {
    "added tokens": {"added_tokens_decoder": {str(len(VOCABULARY)): {"content": "<new>", "special": False}}},
    "cls_token": {"cls_token": "w9"},
    "additional_special_tokens": {"additional_special_tokens": ["<s>"]},
    "MPNet": {"tokenizer_class": "MPNetTokenizer"},
}


@pytest.mark.parametrize("named", BEYOND)
def test_a_vocabulary_that_is_not_plain_berts_is_refused_by_name(named, light, tmp_path):
    with pytest.raises(InputError, match=rf"{named}.*bitwright\[torch\]"):
        Tokenizer(bert_folder(tmp_path, **BEYOND[named]))


def test_a_config_that_contradicts_its_tokenizer_is_refused_without_transformers(light, tmp_path):
    put(tmp_path / "tokenizer.json", describe(bert_folder(tmp_path)))
    edit(tmp_path / "tokenizer_config.json", add_eos_token=True, eos_token="[MASK]")
    with pytest.raises(InputError, match=r"add_eos_token.*bitwright\[torch\]"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("file", "config", "named"),
    [
        (
            "sentence_bert_config.json",
            {"processing_kwargs": {"text": {"max_length": 3}}},
            "processing_kwargs",
        ),
        ("sentence_roberta_config.json", {"tokenizer_args": {"do_lower_case": False}}, "tokenizer_args"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["mine.BertTokenizer", None]}}, "own code"),
    ],
)
def test_a_way_of_tokenizing_that_is_not_followed_is_refused(file, config, named, tmp_path):
    put(bert_folder(tmp_path) / file, config)
    with pytest.raises(InputError, match=named):
        Tokenizer(tmp_path)


@pytest.mark.torch
@pytest.mark.parametrize("make", [marian_tokenizer, m2m_tokenizer])
def test_a_tokenizer_that_is_written_in_python(make, transformers, tmp_path):
    make(transformers, tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for source in (tmp_path, theirs):
        ours = Tokenizer(source)
        assert ours.pad == theirs.pad_token_id
        for text in (*TEXTS[:4], *ODD):
            ids = theirs(text)["input_ids"]
            assert ours.encode(text)[0] == ids
            assert ours.encode(text, 5)[0] == theirs(text, truncation=True, max_length=5)["input_ids"]
            assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.torch
def test_every_file_that_a_tokenizer_of_transformers_reads_is_kept(transformers):
    names = set()
    for module in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"):
        for table in re.findall(r"^VOCAB_FILES_NAMES = (\{.*?\})", module.read_text("utf-8"), re.M | re.S):
            names.update(re.findall(r':\s*"(.+?)"', table))
    assert "target_vocab.json" in names
    assert set(companions(sorted(names))) == names


@pytest.mark.torch
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"do_lower_case": False, "tokenize_chinese_chars": False},
        {"strip_accents": None, "truncation_side": "left"},
        *(
            {"tokenizer_class": f"{x}Tokenizer"}
            for x in ("DistilBert", "Electra", "MobileBert", "SqueezeBert", "ConvBert")
        ),
        *BEYOND.values(),
    ],
)
def test_a_vocabulary_gives_transformers_tokens_and_so_does_the_shipped_file(config, transformers, tmp_path):
    folder = bert_folder(tmp_path / "m", **{"tokenizer_class": "BertTokenizer"} | config)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    put(tmp_path / "tokenizer.json", describe(folder))
    for text in (*ODD, tuple(ODD)):
        parts = [text] if isinstance(text, str) else text
        wanted = theirs(*parts, truncation=True, max_length=9, return_token_type_ids=True)
        for source in (folder, theirs):
            assert Tokenizer(source).encode(text, 9) == (wanted["input_ids"], wanted["token_type_ids"])
        assert Tokenizer(tmp_path).encode(text)[0] == theirs(*parts)["input_ids"]


@pytest.mark.torch
@pytest.mark.parametrize(
    "kind", ["bert", "roberta", "xlm-roberta", "camembert", "mpnet", "ibert", "data2vec-text", "luke", "esm"]
)
def test_the_limit_is_the_most_that_the_model_runs_on(kind, torch, transformers):
    config = transformers.AutoConfig.for_model(kind, **TEXT, max_position_embeddings=24, pad_token_id=1)
    config.entity_vocab_size = 2
    model, limit = transformers.AutoModel.from_config(config), position_limit(config.to_dict())
    model(torch.full((1, limit), 7))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, limit + 1), 7))

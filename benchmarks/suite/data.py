"""Reads the public data, from the folder that fetch_data.py fills."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict, TypeVar

import numpy as np

Item = TypeVar("Item")


class Pair(NamedTuple):
    """Two sentences of STS-B, and their similarity from 0 to 5."""

    first: str
    second: str
    similarity: float


class Review(NamedTuple):
    """A sentence of SST-2. The label is 1 for praise, and 0 otherwise."""

    text: str
    label: int


class Answer(TypedDict):
    text: str


class Question(TypedDict):
    question: str
    answers: list[Answer]


class Paragraph(TypedDict):
    context: str
    qas: list[Question]


class Article(TypedDict):
    """An article in SQuAD's format, with the keys that are read here."""

    paragraphs: list[Paragraph]


def locate(data: Path, name: str) -> Path:
    """Give the path of a file or folder of the data, and stop with advice if it is missing."""
    path = data / name
    if not path.exists():
        raise SystemExit(f"{path} is missing. Run `make bench-data`, or name the data's folder with --data.")
    return path


def shuffle(items: Sequence[Item]) -> list[Item]:
    """Give the items in a random order that is the same in every run. It decides who gets which samples."""
    order = np.random.default_rng(0).permutation(len(items))
    return [items[index] for index in order]


def _lines(data: Path, name: str) -> list[str]:
    return locate(data, name).read_text("utf-8").splitlines()


def read_pairs(data: Path, part: str) -> list[Pair]:
    """Read a part of STS-B: dev, test, test.de or test.zh."""
    rows = csv.reader(_lines(data, f"stsb/{part}.csv"))
    return [Pair(first, second, float(similarity)) for first, second, similarity in rows]


def sentences_of(pairs: Sequence[Pair]) -> list[str]:
    """List both sentences of each pair, so that pair `i` has the places `2i` and `2i + 1`."""
    sentences = []
    for pair in pairs:
        sentences += [pair.first, pair.second]
    return sentences


def read_untested_sentences(data: Path) -> list[str]:
    """Read the first sentence of each of STS-B's dev pairs, unless the test set has it too."""
    tested = set(sentences_of(read_pairs(data, "test")))
    return [pair.first for pair in read_pairs(data, "dev") if pair.first not in tested]


def read_reviews(data: Path, part: str) -> list[Review]:
    """Read a part of SST-2: dev or test."""
    reviews = []
    for line in _lines(data, f"sst2/{part}.tsv"):
        text, label = line.split("\t")
        reviews.append(Review(text, int(label)))
    return reviews


def read_wikitext(data: Path, part: str) -> str:
    """Read a part of WikiText-2: valid or test."""
    return locate(data, f"wikitext2/{part}.txt").read_text("utf-8")


def split_photographs(data: Path) -> tuple[list[Path], list[Path]]:
    """Give the 256 photographs that a quantizer may see, and the others, which it is scored on."""
    photographs = shuffle(sorted(locate(data, "imagenet").glob("*.jpg")))
    return photographs[:256], photographs[256:]


def class_of(photograph: Path) -> int:
    """Give a photograph's ImageNet class, with which its name starts."""
    return int(photograph.name.partition("_")[0])


def read_cranfield(data: Path, part: str) -> list[str]:
    """Read the texts of Cranfield's docs or queries, in the order of their ids. Two documents are empty."""
    return [json.loads(line)["text"] for line in _lines(data, f"cranfield/{part}.jsonl")]


def read_relevance(data: Path, queries: int, documents: int) -> np.ndarray:
    """Read Cranfield's judgments as a (queries, documents) matrix, with 1 where the document is relevant."""
    relevance = np.zeros((queries, documents))
    for row in csv.DictReader(_lines(data, "cranfield/qrels.tsv"), delimiter="\t"):
        relevance[int(row["query_id"]) - 1, int(row["doc_id"]) - 1] = 1
    return relevance


def split_articles(data: Path) -> tuple[list[Article], list[Article]]:
    """Give the 24 articles of XQuAD that a quantizer may see, and the others, which it is scored on."""
    articles = json.loads(locate(data, "xquad/en.json").read_text("utf-8"))["data"]
    return articles[:24], articles[24:]

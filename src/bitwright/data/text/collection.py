"""A search collection in BEIR's layout: documents, queries, and judgments of which answer which."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitwright.data.roles import quoted
from bitwright.data.samples import Keys, content_key
from bitwright.records import Array
from bitwright.records.judgments import JUDGMENT, MOST_RELEVANT, NO_DOCUMENT
from bitwright.support.errors import InputError
from bitwright.tables.formats import open_table
from bitwright.tables.table import Table

_DOCUMENTS = ("corpus", "docs", "documents", "collection", "passages")
_QUERIES = ("queries",)
_JUDGMENTS = ("qrels",)
_QUERY_IDS = ("query-id", "query_id", "qid")
_DOCUMENT_IDS = ("corpus-id", "corpus_id", "doc-id", "doc_id", "docid", "pid")
_OWN_IDS = ("_id", "id")
_TEXTS = ("text", "contents", "query", "passage")
_GAINS = ("score", "relevance", "rel", "label")
# By hand: more than a job reads of either, so that a collection of millions takes no more memory.
_MOST_QUERIES = 400
_MOST_OTHER_DOCUMENTS = 2000
_PAIRS_A_QUERY = 16
Row = tuple[str, str]
"""An id and a text."""


@dataclass(frozen=True, eq=False)
class Collection:
    """A sample of the queries, with their relevant documents and some others."""

    queries: Sequence[str]
    documents: Sequence[str]
    relevant: Sequence[Mapping[int, float]]
    """For each query, the gain of each relevant document, by its place."""
    notes: Sequence[str]

    def labels(self) -> Array:
        """[queries + documents] of `JUDGMENT`, where the queries come first."""
        labels = np.zeros(len(self.queries) + len(self.documents), JUDGMENT)
        labels["is_query"][: len(self.queries)] = True
        labels["documents"] = NO_DOCUMENT
        for row, gains in enumerate(self.relevant):
            labels["documents"][row, : len(gains)] = [len(self.queries) + place for place in gains]
            labels["gains"][row, : len(gains)] = list(gains.values())
        return labels

    def groups(self) -> Keys:
        """[queries + documents]: a document goes with the first query that it answers."""
        keys = np.array([_key(text) for text in (*self.queries, *self.documents)], np.uint64)
        for row, gains in reversed(list(enumerate(self.relevant))):
            keys[[len(self.queries) + place for place in gains]] = keys[row]
        return keys

    def pairs(self) -> Iterator[tuple[tuple[str, str], str]]:
        """For a reranker: each query with some of its relevant documents and some others, and their gains."""
        for query, gains in zip(self.queries, self.relevant, strict=True):
            others = np.random.default_rng(_key(query)).permutation(len(self.documents))[:_PAIRS_A_QUERY]
            places = dict.fromkeys([*list(gains)[: _PAIRS_A_QUERY // 2], *others.tolist()])
            for place in list(places)[:_PAIRS_A_QUERY]:
                yield (query, self.documents[place]), f"{gains.get(place, 0):g}"


def _key(text: str) -> int:
    return content_key(ascii(text).encode())


def _id(cell: str) -> str:
    """A column of whole numbers that has passed through floats is written as 7.0."""
    whole = cell.removesuffix(".0")
    return whole if whole.isdecimal() else cell


def _named(paths: Sequence[Path], names: Sequence[str]) -> list[Path]:
    """A part is a file of that name, or the files in a folder of that name."""

    def role(path: Path) -> str:
        own = path.stem.lower().replace("_", "-").replace(".", "-").partition("-")[0]
        return own if own in (*_DOCUMENTS, *_QUERIES, *_JUDGMENTS) else path.parent.name.lower()

    return [path for path in paths if role(path) in names]


def is_collection(paths: Sequence[Path]) -> bool:
    return bool(_named(paths, _DOCUMENTS) and _named(paths, _QUERIES))


def _column(table: Table, names: Sequence[str], place: int, what: str) -> int:
    """The column with one of these names, or at this place in a table without a header."""
    if not table.has_header:
        return table.column(place)
    for name in names:
        for spelling in (name, name.replace("-", " ")):
            if (found := table.find(spelling)) is not None:
                return found
    raise InputError(
        f"{table.path} has no column of {what} (it has {quoted(table.names)}). Call it {names[0]!r}."
    )


def _rows(tables: Sequence[Table], ids: Sequence[str]) -> Iterator[Row]:
    """A title goes before its text, as in BEIR's own evaluation, unless the text begins with it."""
    for table in tables:
        id_column = _column(table, (*_OWN_IDS, *ids), 0, "ids")
        text_column = _column(table, _TEXTS, -1, "texts")
        title_column = table.find("title")
        for chunk in table.chunks():
            titles = [""] * len(chunk) if title_column is None else chunk.text(title_column)
            for name, title, text in zip(chunk.text(id_column), titles, chunk.text(text_column), strict=True):
                whole = text if text.startswith(title) else f"{title} {text}".strip()
                if whole:
                    yield _id(name), whole


def _judgments(tables: Sequence[Table]) -> dict[str, dict[str, float]]:
    """By query, the gain of each relevant document. TREC's files have one more column, after the query's."""
    found: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for table in tables:
        query_column = _column(table, _QUERY_IDS, 0, "query ids")
        document_column = _column(table, _DOCUMENT_IDS, -2, "document ids")
        gain_column = _column(table, _GAINS, -1, "relevance")
        for chunk in table.chunks():
            gains = chunk.numbers([gain_column])[:, 0].tolist()
            for query, name, gain in zip(
                chunk.text(query_column), chunk.text(document_column), gains, strict=True
            ):
                if gain == math.inf:
                    raise InputError(f"{table.path} has an infinite relevance. Give a grade, such as 1.")
                if gain > 0:
                    found[_id(query)][_id(name)] = gain
    return dict(found)


def open_collection(paths: Sequence[Path], encoding: str | None) -> Collection:
    """Which queries and documents are taken depends on their content, and not on their order."""

    def tables(names: Sequence[str]) -> list[Table]:
        return [open_table(path, encoding=encoding) for path in _named(paths, names)]

    query_tables = tables(_QUERIES)
    document_tables = tables(_DOCUMENTS)
    judgment_tables = tables(_JUDGMENTS)
    notes = [note for table in (*query_tables, *document_tables, *judgment_tables) for note in table.notes]
    judged = _judgments(judgment_tables)
    rows = _rows(query_tables, _QUERY_IDS)
    queries = heapq.nsmallest(_MOST_QUERIES, rows, key=lambda row: (row[0] not in judged, _key(row[1])))
    best = [_most_relevant(judged.get(name, {})) for name, _ in queries]
    wanted = {name for gains in best for name in gains}
    rows = _rows(document_tables, _DOCUMENT_IDS)
    count = len(wanted) + _MOST_OTHER_DOCUMENTS
    documents = heapq.nsmallest(count, rows, key=lambda row: (row[0] not in wanted, _key(row[1])))
    if not queries or not documents:
        empty = (document_tables if queries else query_tables)[0].path
        raise InputError(f"{empty} has no texts. A collection needs both queries and documents.")
    places = {name: place for place, (name, _) in enumerate(documents)}
    relevant = [{places[name]: gain for name, gain in gains.items() if name in places} for gains in best]
    if judgment_tables and not any(relevant):
        raise InputError(
            f"No row of {judgment_tables[0].path} names both a query and a document of the collection. "
            "Check its ids, or remove the file."
        )
    return Collection([text for _, text in queries], [text for _, text in documents], relevant, notes)


def _most_relevant(gains: Mapping[str, float]) -> dict[str, float]:
    return dict(sorted(gains.items(), key=lambda item: (-item[1], item[0]))[:MOST_RELEVANT])

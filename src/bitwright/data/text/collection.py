"""A search collection in BEIR's layout: documents, queries, and judgments of which answer which."""

import heapq
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bitwright.data.labels import first_column
from bitwright.data.roles import quoted
from bitwright.data.samples import Keys, text_key
from bitwright.records import Array
from bitwright.records.judgments import JUDGMENT, MOST_RELEVANT, NO_DOCUMENT
from bitwright.support.errors import InputError
from bitwright.tables.formats import open_table
from bitwright.tables.table import Table

# What the files or folders of each part are called.
_DOCUMENTS = ("corpus", "docs", "documents", "collection", "passages")
_QUERIES = ("queries",)
_JUDGMENTS = ("qrels",)
# What their columns are called.
_QUERY_IDS = ("query-id", "query_id", "qid")
_DOCUMENT_IDS = ("corpus-id", "corpus_id", "doc-id", "doc_id", "docid", "pid")
_OWN_IDS = ("_id", "id")
_TEXTS = ("text", "contents", "query", "passage")
_GAINS = ("score", "relevance", "rel", "label")
# The queries that are kept. By hand: more than a job reads, so that millions take no more memory.
_MOST_QUERIES = 400
# The documents that are kept besides the relevant ones. By hand, likewise.
_MOST_OTHER_DOCUMENTS = 2000
# The documents that a reranker scores for each query, of which up to half are relevant. By hand.
_PAIRS_PER_QUERY = 16


class _Row(NamedTuple):
    id: str
    text: str


@dataclass(frozen=True, eq=False)
class Collection:
    """A sample of the queries, with their relevant documents and some others."""

    queries: Sequence[str]
    documents: Sequence[str]
    relevant: Sequence[Mapping[int, float]]
    """For each query, the gain of each relevant document, by its place in `documents`."""
    notes: Sequence[str]

    def labels(self) -> Array:
        """Return [queries + documents] records of the type `JUDGMENT`, where the queries come first."""
        labels = np.zeros(len(self.queries) + len(self.documents), JUDGMENT)
        labels["is_query"][: len(self.queries)] = True
        labels["documents"] = NO_DOCUMENT
        for row, gains in enumerate(self.relevant):
            labels["documents"][row, : len(gains)] = [len(self.queries) + place for place in gains]
            labels["gains"][row, : len(gains)] = list(gains.values())
        return labels

    def groups(self) -> Keys:
        """Return [queries + documents] keys, where a document has that of the first query that it answers."""
        keys = np.array([text_key(text) for text in (*self.queries, *self.documents)], np.uint64)
        for row, gains in reversed(list(enumerate(self.relevant))):
            keys[[len(self.queries) + place for place in gains]] = keys[row]
        return keys

    def pairs(self) -> Iterator[tuple[tuple[str, str], str]]:
        """Yield a reranker's samples, (query, document) with the gain, for relevant documents and others."""
        for query, gains in zip(self.queries, self.relevant, strict=True):
            relevant = list(gains)[: _PAIRS_PER_QUERY // 2]
            rng = np.random.default_rng(text_key(query))
            others = rng.permutation(len(self.documents))[:_PAIRS_PER_QUERY].tolist()
            distinct_places = list(dict.fromkeys([*relevant, *others]))
            for place in distinct_places[:_PAIRS_PER_QUERY]:
                yield (query, self.documents[place]), f"{gains.get(place, 0):g}"


def _id(cell: str) -> str:
    """A column of whole numbers that has passed through floats is written as 7.0."""
    whole = cell.removesuffix(".0")
    return whole if whole.isdecimal() else cell


def _part_name(path: Path) -> str:
    """The first word of a file's name, if that names a part of a collection; or else its folder's name."""
    first_word = path.stem.lower().replace("_", "-").replace(".", "-").partition("-")[0]
    if first_word in (*_DOCUMENTS, *_QUERIES, *_JUDGMENTS):
        return first_word
    return path.parent.name.lower()


def _named(paths: Sequence[Path], names: Sequence[str]) -> list[Path]:
    return [path for path in paths if _part_name(path) in names]


def is_collection(paths: Sequence[Path]) -> bool:
    """Tell whether the files' names show both documents and queries."""
    return bool(_named(paths, _DOCUMENTS) and _named(paths, _QUERIES))


def _column(table: Table, names: Sequence[str], place: int, what: str) -> int:
    """The column with one of these names, or at this place in a table without a header."""
    if not table.has_header:
        return table.column(place)
    for name in names:
        column = first_column(table, (name, name.replace("-", " ")))
        if column is not None:
            return column
    raise InputError(
        f"{table.path} has no column of {what} (it has {quoted(table.names)}). Call it {names[0]!r}."
    )


def _rows(tables: Sequence[Table], ids: Sequence[str]) -> Iterator[_Row]:
    """A title goes before its text, as in BEIR's own evaluation, unless the text begins with it."""
    for table in tables:
        id_column = _column(table, (*_OWN_IDS, *ids), 0, "ids")
        text_column = _column(table, _TEXTS, -1, "texts")
        title_column = table.find("title")
        for chunk in table.chunks():
            titles = [""] * len(chunk) if title_column is None else chunk.text(title_column)
            cells = zip(chunk.text(id_column), titles, chunk.text(text_column), strict=True)
            for row_id, title, text in cells:
                if not text.startswith(title):
                    text = f"{title} {text}".strip()
                if text:
                    yield _Row(_id(row_id), text)


def _judgments(tables: Sequence[Table]) -> dict[str, dict[str, float]]:
    """By query, the gain of each relevant document. TREC's files have one more column, after the query's."""
    judgments: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for table in tables:
        query_column = _column(table, _QUERY_IDS, 0, "query ids")
        document_column = _column(table, _DOCUMENT_IDS, -2, "document ids")
        gain_column = _column(table, _GAINS, -1, "relevance")
        for chunk in table.chunks():
            gains = chunk.numbers([gain_column])[:, 0].tolist()
            cells = zip(chunk.text(query_column), chunk.text(document_column), gains, strict=True)
            for query_id, document_id, gain in cells:
                if gain == math.inf:
                    raise InputError(f"{table.path} has an infinite relevance. Give a grade, such as 1.")
                if gain > 0:
                    judgments[_id(query_id)][_id(document_id)] = gain
    return dict(judgments)


def _sample(rows: Iterable[_Row], count: int, preferred_ids: Container[str]) -> list[_Row]:
    """Some rows, the preferred ones first. Their content decides which, and not their order."""
    return heapq.nsmallest(count, rows, key=lambda row: (row.id not in preferred_ids, text_key(row.text)))


def _most_relevant(gains: Mapping[str, float]) -> dict[str, float]:
    ranked_ids = sorted(gains, key=lambda document_id: (-gains[document_id], document_id))
    return {document_id: gains[document_id] for document_id in ranked_ids[:MOST_RELEVANT]}


def open_collection(paths: Sequence[Path], encoding: str | None) -> Collection:
    """Read a sample of a collection's queries, their relevant documents, and some other documents.

    Args:
        paths: Its tables. The judgments may be absent.
        encoding: Theirs, or None to detect it.

    Raises:
        InputError: If a table lacks a column or has no texts, or the judgments match nothing.
    """

    def tables(names: Sequence[str]) -> list[Table]:
        return [open_table(path, encoding=encoding) for path in _named(paths, names)]

    query_tables = tables(_QUERIES)
    document_tables = tables(_DOCUMENTS)
    judgment_tables = tables(_JUDGMENTS)
    notes: list[str] = []
    for table in (*query_tables, *document_tables, *judgment_tables):
        notes += table.notes

    judgments = _judgments(judgment_tables)
    queries = _sample(_rows(query_tables, _QUERY_IDS), _MOST_QUERIES, judgments)
    gains_by_query = [_most_relevant(judgments.get(query.id, {})) for query in queries]
    relevant_ids = set[str]().union(*gains_by_query)
    document_count = len(relevant_ids) + _MOST_OTHER_DOCUMENTS
    documents = _sample(_rows(document_tables, _DOCUMENT_IDS), document_count, relevant_ids)
    if not queries or not documents:
        empty_tables = document_tables if queries else query_tables
        raise InputError(
            f"{empty_tables[0].path} has no texts. A collection needs both queries and documents."
        )

    places = {document.id: place for place, document in enumerate(documents)}
    relevant = []
    for gains in gains_by_query:
        relevant.append({places[name]: gain for name, gain in gains.items() if name in places})
    if judgment_tables and not any(relevant):
        raise InputError(
            f"No row of {judgment_tables[0].path} names both a query and a document of the collection. "
            "Check its ids, or remove the file."
        )
    return Collection([row.text for row in queries], [row.text for row in documents], relevant, notes)

"""Three labelled tasks: search, sentence similarity in three languages, and question answering.

The float scores come from sentence-transformers and transformers, so a fault in an export counts as a loss.
Each task gives two drops in percent: `labelled`, and `expected`, which has the labels' noise taken out.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession
from scipy.special import expit, softmax
from scipy.stats import rankdata, zscore
from sklearn.linear_model import LogisticRegression

from suite import data as public
from suite.runtime import Arrays, open_session
from suite.scores import cached_array, percent_lost, similarity_drops, unit_length

TOP_RESULTS = 10  # the depth of NDCG
FITTED_RESULTS = 50  # of each query: the best matches, on which the chance of relevance is fitted
LANGUAGE_PARTS = ("test", "test.de", "test.zh")
MAX_PASSAGE_TOKENS = 512
MAX_ANSWER_SPAN = 30  # the most tokens by which an answer's end may follow its start
ARTICLES = {"a", "an", "the"}  # which SQuAD's F1 ignores


class FloatModel:
    """A model of the hub as its own library runs it. Its outputs are kept in the folder `cache`."""

    def __init__(self, hub_id: str, cache: Path) -> None:
        from transformers import AutoTokenizer

        self.hub_id = hub_id
        self.cache = cache
        self.tokenizer = AutoTokenizer.from_pretrained(hub_id)

    @cached_property
    def weight_bytes(self) -> int:
        """The size in float32 of the model without its head."""
        from transformers import AutoModel

        return 4 * AutoModel.from_pretrained(self.hub_id).num_parameters()

    @cached_property
    def embedder(self):
        """The model as a `SentenceTransformer`."""
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(self.hub_id, device="cpu")

    def embed(self, texts: list[str]) -> np.ndarray:
        """Give a unit vector for each text: (texts, width)."""
        path = self._cache_file(texts)
        return cached_array(path, lambda: self.embedder.encode(texts, normalize_embeddings=True))

    def span_logits(self, passages: list[list[int]]) -> list[np.ndarray]:
        """Give each passage's logits for the start and the end of its answer: (2, tokens)."""
        joined = cached_array(self._cache_file(passages), lambda: self._joined_span_logits(passages))
        ends = np.cumsum([len(tokens) for tokens in passages])
        return np.split(joined, ends[:-1], axis=1)

    def _joined_span_logits(self, passages: list[list[int]]) -> np.ndarray:
        import torch
        from transformers import AutoModelForQuestionAnswering

        model = AutoModelForQuestionAnswering.from_pretrained(self.hub_id)
        logits = []
        with torch.no_grad():
            for tokens in passages:
                output = model(torch.tensor([tokens]))
                logits.append(torch.cat([output.start_logits, output.end_logits]).numpy())
        return np.concatenate(logits, axis=1)

    def _cache_file(self, inputs: Sequence[object]) -> Path:
        key = hashlib.sha256(json.dumps([self.hub_id, inputs]).encode())
        return self.cache / f"{key.hexdigest()[:16]}.npy"


def _feed(session: InferenceSession, encoding: Arrays) -> Arrays:
    """Pick the model's inputs. Token types are zeros where the tokenizer gives none."""
    zeros = np.zeros_like(encoding["input_ids"])
    return {given.name: encoding.get(given.name, zeros) for given in session.get_inputs()}


def _embed(session: InferenceSession, float_model: FloatModel, texts: Sequence[str]) -> np.ndarray:
    """Embed each text alone, so that there is no padding: (texts, width)."""
    max_length = float_model.embedder.max_seq_length
    vectors = []
    for text in texts:
        encoding = float_model.tokenizer(text, truncation=True, max_length=max_length, return_tensors="np")
        token_vectors = session.run(None, _feed(session, encoding))[0][0]
        vectors.append(token_vectors.mean(axis=0))
    return unit_length(np.array(vectors))


def score_search(model: Path, float_model: FloatModel, data: Path) -> dict[str, float]:
    """Search Cranfield, and give the drops in NDCG@10.

    `old_index` is the expected drop when the model's queries search the float model's documents.
    """
    queries = public.read_cranfield(data, "queries")
    documents = public.read_cranfield(data, "docs")
    relevance = public.read_relevance(data, len(queries), len(documents))

    float_index = float_model.embed(documents)
    float_scores = float_model.embed(queries) @ float_index.T
    session = open_session(model)
    query_vectors = _embed(session, float_model, queries)
    scores = query_vectors @ _embed(session, float_model, documents).T
    old_index_scores = query_vectors @ float_index.T

    chances = _chances_of_relevance(float_scores, relevance)
    float_gain = _dcg(chances, float_scores).mean()
    return {
        "expected": percent_lost(_dcg(chances, scores).mean(), float_gain),
        "labelled": percent_lost(_mean_ndcg(relevance, scores), _mean_ndcg(relevance, float_scores)),
        "old_index": percent_lost(_dcg(chances, old_index_scores).mean(), float_gain),
    }


def _chances_of_relevance(scores: np.ndarray, relevance: np.ndarray) -> np.ndarray:
    """Smooth (queries, documents) labels into a logistic curve of the score, standardized for each query."""
    standardized = zscore(scores, axis=1)
    is_fitted = rankdata(-scores, axis=1) <= FITTED_RESULTS
    curve = LogisticRegression(C=1e6)  # next to no regularization
    curve.fit(standardized[is_fitted].reshape(-1, 1), relevance[is_fitted])
    return expit(curve.coef_[0] * standardized + curve.intercept_)


def _dcg(gains: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Give each query's discounted cumulative gain. Both arguments are (queries, documents)."""
    best_first = np.argsort(-scores, axis=1)[:, :TOP_RESULTS]
    ranks = np.arange(1, TOP_RESULTS + 1)
    discounted = np.take_along_axis(gains, best_first, axis=1) / np.log2(ranks + 1)
    return discounted.sum(axis=1)


def _mean_ndcg(relevance: np.ndarray, scores: np.ndarray) -> float:
    return np.mean(_dcg(relevance, scores) / _dcg(relevance, relevance))


def score_languages(model: Path, float_model: FloatModel, data: Path) -> dict[str, float]:
    """Rank STS-B's pairs in English, German and Chinese, and give the largest drops in rank correlation."""
    session = open_session(model)
    expected_drops = []
    labelled_drops = []
    for part in LANGUAGE_PARTS:
        pairs = public.read_pairs(data, part)
        sentences = public.sentences_of(pairs)
        similarities = np.array([pair.similarity for pair in pairs])
        vectors = _embed(session, float_model, sentences)
        expected, labelled = similarity_drops(vectors, float_model.embed(sentences), similarities)
        expected_drops.append(expected)
        labelled_drops.append(labelled)
    return {"expected": max(expected_drops), "labelled": max(labelled_drops)}


class Passage:
    """A question and the paragraph that answers it, as tokens."""

    def __init__(self, question: public.Question, context: str, float_model: FloatModel) -> None:
        self.context = context
        self.true_answer = question["answers"][0]["text"]
        self.encoding = float_model.tokenizer(
            question["question"],
            context,
            truncation="only_second",
            max_length=MAX_PASSAGE_TOKENS,
            return_tensors="np",
        )

    def span_scores(self, logits: np.ndarray) -> np.ndarray:
        """Score each (first token, last token) by (2, tokens) logits, or as -inf if it is no answer."""
        in_context = np.array([part == 1 for part in self.encoding.sequence_ids()])
        places = np.arange(len(in_context))
        spans = places[None, :] - places[:, None]
        is_answer = in_context[:, None] & in_context[None, :] & (spans >= 0) & (spans <= MAX_ANSWER_SPAN)
        start_logits, end_logits = logits
        return np.where(is_answer, start_logits[:, None] + end_logits[None, :], -np.inf)

    def grade(self, logits: np.ndarray, float_logits: np.ndarray) -> tuple[float, float]:
        """Give the float model's probability of the answer that `logits` choose, and that answer's F1."""
        scores = self.span_scores(logits)
        first, last = divmod(int(scores.argmax()), len(scores))
        probabilities = softmax(self.span_scores(float_logits))
        start = self.encoding.token_to_chars(first).start
        end = self.encoding.token_to_chars(last).end
        return probabilities[first, last], word_f1(self.context[start:end], self.true_answer)


def word_f1(answer: str, true_answer: str) -> float:
    """Give the harmonic mean of the precision and the recall of an answer's words."""
    given = _count_words(answer)
    wanted = _count_words(true_answer)
    in_common = (given & wanted).total()
    if in_common == 0:
        return 0.0
    return 2 * in_common / (given.total() + wanted.total())


def _count_words(text: str) -> Counter[str]:
    words = re.findall(r"\w+", text.lower())
    return Counter(word for word in words if word not in ARTICLES)


def score_answers(model: Path, float_model: FloatModel, data: Path) -> dict[str, float]:
    """Answer XQuAD's questions on the articles that no quantizer saw, and give the drops in F1."""
    _, articles = public.split_articles(data)
    passages = []
    for article in articles:
        for paragraph in article["paragraphs"]:
            passages += [
                Passage(question, paragraph["context"], float_model) for question in paragraph["qas"]
            ]
    tokens = [passage.encoding["input_ids"][0].tolist() for passage in passages]
    all_float_logits = float_model.span_logits(tokens)

    session = open_session(model)
    grades = []
    float_grades = []
    for passage, float_logits in zip(passages, all_float_logits, strict=True):
        outputs = session.run(["start_logits", "end_logits"], _feed(session, passage.encoding))
        grades.append(passage.grade(np.concatenate(outputs), float_logits))
        float_grades.append(passage.grade(float_logits, float_logits))
    probability, f1 = np.mean(grades, axis=0)
    float_probability, float_f1 = np.mean(float_grades, axis=0)
    return {"expected": percent_lost(probability, float_probability), "labelled": percent_lost(f1, float_f1)}

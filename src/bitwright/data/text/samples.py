"""Text as samples: one for each text for encoders, and windows of the running text for decoders."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitwright.data.labels import encode_labels
from bitwright.data.roles import PAIR_SCORE, fixed, is_cache, vocabulary
from bitwright.data.samples import SampleSet, Unit
from bitwright.data.text.collection import Collection
from bitwright.data.text.documents import Corpus, Document
from bitwright.data.text.inputs import TokenInputs
from bitwright.data.text.messages import Prompt
from bitwright.data.text.survey import survey_texts
from bitwright.data.text.tokenizer import Text, Tokenizer
from bitwright.data.text.windows import window_samples
from bitwright.records import Array, DataOptions, Signature
from bitwright.records.data_options import Config
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.support.hub import read_config

# Texts are cut to this many tokens where nothing gives the model's limit. It is BERT's.
_USUAL_LIMIT = 512
# More than tokens span on average, so that a huge line can be cut before it is tokenized.
_CHARACTERS_PER_TOKEN = 64
# A model predicts tokens if its output is this share of the tokenizer's size, which added tokens may raise.
_LEAST_VOCABULARY_SHARE = 0.9
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


def _is_language_model(signature: Signature, tokenizer: Tokenizer, data_options: DataOptions) -> bool:
    output_names = " ".join(spec.name for spec in signature.outputs)
    if data_options.pooling or any(word in output_names for word in ("hidden", "embed", PAIR_SCORE)):
        return False
    vocabulary_share = (vocabulary(signature) or 0) / max(tokenizer.size, 1)
    predicts_next_token = vocabulary_share >= _LEAST_VOCABULARY_SHARE and not tokenizer.has_mask_token
    return predicts_next_token or any(is_cache(spec.name) for spec in signature.inputs)


def _is_reranker(signature: Signature) -> bool:
    """Whether the model reads a query and a document together, and scores the pair."""
    if any(spec.name == PAIR_SCORE for spec in signature.outputs):
        return True
    return all(len(spec.shape or ()) == 1 or fixed(spec, -1) in (1, 2) for spec in signature.outputs)


def _model_prompts(data_options: DataOptions) -> Config:
    """sentence-transformers' prompts by name, unless the user gave a prompt that is none of them."""
    if not data_options.tokenizer or not isinstance(data_options.tokenizer, str):
        return {}
    prompts = read_config(Path(data_options.tokenizer, "config_sentence_transformers.json")).get("prompts")
    if not isinstance(prompts, dict):
        return {}
    if data_options.prompt and data_options.prompt not in prompts.values():
        return {}
    return prompts


def _search_prompts(collection: Collection, data_options: DataOptions) -> list[Prompt]:
    """Of each query and then each document, as sentence-transformers' `encode_query` and so on choose."""
    prompts = _model_prompts(data_options)
    query_prompt = prompts.get("query", data_options.prompt) or ""
    document_prompt_name = next((name for name in _DOCUMENT_PROMPTS if name in prompts), "")
    document_prompt = prompts.get(document_prompt_name, data_options.prompt) or ""

    counts = f"{len(collection.queries):,} queries and {len(collection.documents):,} documents"
    judgments = "with judgments" if any(collection.relevant) else "without judgments"
    assume("collection", f"{counts}, {judgments}")
    if query_prompt or document_prompt:
        assume("prompt", f"{query_prompt!r} for queries, and {document_prompt!r} for documents")
    of_queries = [Prompt(query_prompt, "query")] * len(collection.queries)
    of_documents = [Prompt(document_prompt, "document")] * len(collection.documents)
    return of_queries + of_documents


def _most_tokens(inputs: TokenInputs, data_options: DataOptions) -> int:
    if data_options.max_length:
        return data_options.max_length
    most = inputs.limit or inputs.tokenizer.usual_length or _USUAL_LIMIT
    end = "last" if inputs.tokenizer.cuts_left else "first"
    reason = "the model's limit" if inputs.limit else "since nothing gives the model's limit"
    assume("tokens", f"the {end} {most:,} of each text, {reason}")
    return most


@dataclass(frozen=True, eq=False)
class _TextReader:
    """Tokenizes the chosen texts of a corpus, and encodes their labels."""

    corpus: Corpus
    inputs: TokenInputs
    data_options: DataOptions
    own_prompts: Sequence[Prompt]
    """Each text's, in a search. Other texts have the one in the options."""
    most_tokens: int
    finds_answers: bool
    judgments: Array | None
    """[texts]: the labels of a search collection."""

    def _kept(self, size: int) -> slice:
        """The part of a text, or of its tokens, that is left when it is cut to this size."""
        return slice(-size, None) if self.inputs.tokenizer.cuts_left else slice(size)

    def _prompt(self, number: int) -> Prompt:
        return self.own_prompts[number] if self.own_prompts else Prompt(self.data_options.prompt or "")

    def _cut(self, text: Text) -> Text:
        kept = self._kept(self.most_tokens * _CHARACTERS_PER_TOKEN)
        if isinstance(text, str):
            return text[kept]
        first, second = text
        return first[kept], second[kept]

    def _labels(self, chosen: dict[int, Document]) -> Array | None:
        """[chosen], or None unless each has a label that this model can be scored on."""
        if self.judgments is not None:
            return self.judgments[list(chosen)]
        cells = [label for _, label in chosen.values() if label is not None]
        if len(cells) < len(chosen):
            return None
        if self.corpus.has_answers:
            return np.array(cells, str) if self.finds_answers else None
        if self.data_options.generation_config:  # a model that writes has reference texts
            return np.array(cells, str)
        return encode_labels(cells, self.data_options.class_names)

    def fetch(self, numbers: Sequence[int]) -> Iterator[tuple[int, Unit]]:
        wanted = set(numbers)
        chosen: dict[int, Document] = {}
        for number, (text, cell) in enumerate(self.corpus.documents()):
            if number in wanted:
                chosen[number] = (self._cut(text), cell)
        labels = self._labels(chosen)
        kept = self._kept(self.most_tokens)
        for place, (number, (text, _)) in enumerate(chosen.items()):
            ids, segments = self.inputs.tokenizer.encode_sample(text, self._prompt(number), self.most_tokens)
            if ids:
                label = None if labels is None else labels[place : place + 1]
                yield number, self.inputs.unit(ids[kept], segments[kept], label)


def _samples_by_text(
    corpus: Corpus, inputs: TokenInputs, signature: Signature, data_options: DataOptions
) -> SampleSet:
    notes = list(corpus.notes)
    most_tokens = _most_tokens(inputs, data_options)
    collection = corpus.collection
    own_prompts: list[Prompt] = []
    judgments = None
    groups = None
    if collection and _is_reranker(signature):
        assume("collection", "each query is paired with its relevant documents, and some others")
        corpus = Corpus([list(collection.pairs())])
    elif collection:
        corpus = Corpus([[(text, None) for text in (*collection.queries, *collection.documents)]])
        own_prompts = _search_prompts(collection, data_options)
        judgments = collection.labels()
        groups = collection.groups()

    finds_answers = any("start_logit" in spec.name.lower() for spec in signature.outputs)
    # Questions on one passage stay on one side of the split, as do the documents of one query.
    grouping_side = 1 if finds_answers else 0
    texts: Iterable[Text] = (text for text, _ in corpus.documents())
    if own_prompts:  # a query is another sample than a document of the same words
        texts = (f"{prompt.text}{text}" for prompt, text in zip(own_prompts, texts, strict=True))
    survey = survey_texts(texts, most_tokens, grouping_side)
    reader = _TextReader(corpus, inputs, data_options, own_prompts, most_tokens, finds_answers, judgments)
    return SampleSet(
        sizes=np.ones(len(survey.keys), np.int64),
        fingerprint=survey.fingerprint,
        fetch=reader.fetch,
        collate=inputs.collate,
        notes=notes,
        fixed_batch=inputs.fixed_batch,
        keys=survey.keys,
        groups=survey.groups if groups is None else groups,
        length_limit=inputs.limit,
    )


def text_samples(name: str, corpus: Corpus, signature: Signature, data_options: DataOptions) -> SampleSet:
    """Survey a corpus, which messages call `name`, in the way that the model reads text.

    Raises:
        InputError: If text cannot fill the model's inputs, or the options do not suit the model.
    """
    inputs = TokenInputs(name, signature, data_options)
    if inputs.fixed_length and (data_options.max_length or 0) > inputs.fixed_length:
        raise InputError(
            f"--max-length is {data_options.max_length}, and the model takes exactly {inputs.limit} tokens."
        )
    if _is_language_model(signature, inputs.tokenizer, data_options):
        return window_samples(name, corpus, inputs, data_options)
    return _samples_by_text(corpus, inputs, signature, data_options)

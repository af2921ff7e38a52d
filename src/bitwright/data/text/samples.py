"""Text as a model's inputs: one sample a text for encoders, windows of the running text for decoders."""

import hashlib
from array import array as packed
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.data.arrays.casts import cast
from bitwright.data.labels import encode_labels
from bitwright.data.roles import PAIR_SCORE, fixed, is_cache, is_derived, is_segments, token_input, vocabulary
from bitwright.data.samples import SampleSet, Unit, content_key
from bitwright.data.text.collection import Collection
from bitwright.data.text.documents import Corpus
from bitwright.data.text.tokenizer import Text, Tokenizer
from bitwright.data.text.tokenizer_files import position_limit
from bitwright.records import Array, DataOptions, Signature, Tensors
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.support.hub import read_config

_WINDOW = 128  # tokens. By hand: context against the size of a decoder's logits
_USUAL_LIMIT = 512  # BERT's
# Running text is tokenized in blocks, evenly spaced if there is more than this. By hand: they bound time.
_BLOCK_CHARACTERS, _MOST_CHARACTERS = 1 << 15, 4 << 20
_CHARACTERS_A_TOKEN = 64  # more than tokens span on average, so a huge line can be cut before it is tokenized


class _TokenInputs:
    """Puts token ids into a model's inputs, each of shape [samples, tokens]."""

    def __init__(self, name: str, signature: Signature, data_options: DataOptions) -> None:
        if (tokens := token_input(signature)) is None:
            way_out = "Give it arrays, in a .npz."
            raise InputError(f"{name} is read as text, but the model takes no token ids. {way_out}")
        self.tokens, self.fixed_batch, self.fixed_length = tokens, fixed(tokens, 0), fixed(tokens, 1)
        self.mask = next((spec for spec in signature.inputs if "mask" in spec.name.lower()), None)
        self.segments = next((spec for spec in signature.inputs if is_segments(spec.name)), None)
        others = [spec.name for spec in signature.inputs if spec not in (tokens, self.mask)]
        if other := next((name for name in others if not is_derived(name)), None):
            raise InputError(f"Text cannot fill the model's input {other!r}. Give all its inputs in a .npz.")
        if data_options.tokenizer is None:
            way_out = "Name the model's tokenizer with --tokenizer (a file, folder or hub id)."
            raise InputError(f"{name} is text. {way_out}")
        self.tokenizer = tokenizer = Tokenizer(data_options.tokenizer)
        config = data_options.model_config or tokenizer.model_config
        limits = (
            data_options.length_limit or tokenizer.limit,
            None if data_options.length_limit else position_limit(config),
        )
        self.limit = self.fixed_length or min(filter(None, limits), default=None)
        # A decoder's classifier finds its last token by the config's pad id, or else takes the last place.
        own, kind = config.get("pad_token_id"), str(config.get("model_type"))
        self.pad = own if isinstance(own, int) and 0 <= own < tokenizer.size else tokenizer.pad
        blind = own is None and "ForSequenceClassification" in str(config.get("architectures"))
        self.pads_left = tokenizer.pads_left or kind == "xlnet"
        # Only padding on the right, that the model can tell, leaves each text's result as it is alone.
        self.pads = self.mask is not None and self.pad is not None and not blind and not self.pads_left
        self.reads_padding = kind.startswith("siglip")  # trained on texts padded to its limit, with no mask
        if self.reads_padding:
            self.fixed_length, self.pad = self.limit, tokenizer.pad
        if self.fixed_length:
            side = "left" if self.pads_left else "right"
            assume("padding", f"to {self.fixed_length} tokens, on the {side}, with id {self.pad or 0}")

    def unit(self, ids: list[int] | Array, segments: list[int] | None, label: Array | None) -> Unit:
        inputs = {self.tokens.name: cast(np.array([ids], np.int64), self.tokens, "the text")}
        if self.mask:
            inputs[self.mask.name] = np.ones((1, len(ids)), self.mask.dtype)
        if self.segments and segments is not None:
            inputs[self.segments.name] = np.array([segments], self.segments.dtype)
        return Unit(inputs, label, "padded" if self.pads or self.fixed_length else len(ids))

    def collate(self, units: Sequence[Tensors]) -> Tensors:
        shape = len(units), self.fixed_length or max(unit[self.tokens.name].shape[1] for unit in units)
        batch = {name: np.zeros(shape, array.dtype) for name, array in units[0].items()}
        batch[self.tokens.name].fill(self.pad or 0)
        if self.mask and self.reads_padding:
            batch[self.mask.name].fill(1)
        for row, unit in enumerate(units):
            for name, array in unit.items():
                start = shape[1] - array.shape[1] if self.pads_left else 0
                batch[name][row, start : start + array.shape[1]] = array[0]
        return batch


def _survey(texts: Iterable[Text], length: int, grouping: int = 0) -> tuple[Array, Array | None, int, str]:
    """Each text's key, that of its `grouping` side if it is a pair, the characters, and the fingerprint."""
    keys, queries, characters, digest = packed("Q"), packed("Q"), 0, hashlib.sha256(repr((length,)).encode())
    for text in texts:
        characters += len(text)
        digest.update(content := ascii(text).encode())
        keys.append(content_key(content))
        queries.append(keys[-1] if isinstance(text, str) else content_key(ascii(text[grouping]).encode()))
    groups = None if queries == keys else np.array(queries, np.uint64)
    return np.array(keys, np.uint64), groups, characters, digest.hexdigest()


def _blocks(texts: Iterable[str]) -> Iterator[str]:
    pending = ""
    for text in texts:
        pending += text
        while len(pending) >= _BLOCK_CHARACTERS:
            # Cutting before a space leaves the words on both sides as the tokenizer would find them.
            end = max(pending.rfind(" ", 1, _BLOCK_CHARACTERS), 0) or _BLOCK_CHARACTERS
            yield pending[:end]
            pending = pending[end:]
    yield pending


def _windows(name: str, corpus: Corpus, inputs: _TokenInputs, length: int) -> SampleSet:
    *_, characters, fingerprint = _survey(corpus.running_text(), length)
    stride, tokenizer = characters // max(_MOST_CHARACTERS, 1024 * length) + 1, inputs.tokenizer
    assume("tokens", f"running text in windows of {length:,}" + f", 1 part in {stride}" * (stride > 1))
    blocks = islice(_blocks(corpus.running_text()), 0, None, stride)
    ids = np.concatenate([np.array(tokenizer.encode(block, special=False)[0], np.int32) for block in blocks])
    opening = np.array(tokenizer.opening()[:1], np.int32)
    step = length - len(opening)
    if 0 < len(ids) < 4 * step:
        raise InputError(
            f"{name} is too short: its {len(ids):,} tokens make under four windows of {length}. "
            "Give some tens of pages of text, or a smaller --max-length."
        )

    def fetch(numbers: Sequence[int]) -> Iterator[tuple[int, Unit]]:
        for number in numbers:
            yield number, inputs.unit(np.append(opening, ids[number * step :][:step]), None, None)

    windows = ids[: len(ids) // step * step].astype("<i4").reshape(-1, step)
    keys = np.array([content_key(window.tobytes()) for window in windows], np.uint64)
    sizes, notes = np.ones(len(keys), np.int64), list(corpus.notes)
    return SampleSet(
        sizes,
        fingerprint,
        fetch,
        inputs.collate,
        notes,
        inputs.fixed_batch,
        keys=keys,
        length_limit=inputs.limit,
    )


def _is_decoder(signature: Signature, tokenizer: Tokenizer, data_options: DataOptions) -> bool:
    # A model's vocabulary may be a little smaller than its tokenizer's, which can have added tokens.
    predicts = (vocabulary(signature) or 0) / max(tokenizer.size, 1) >= 0.9 and not tokenizer.has_mask_token
    names = " ".join(spec.name for spec in signature.outputs)
    embeds = data_options.pooling or any(word in names for word in ("hidden", "embed", PAIR_SCORE))
    return not embeds and (predicts or any(is_cache(spec.name) for spec in signature.inputs))


def _scores_pairs(signature: Signature) -> bool:
    """Whether the model is a reranker, which reads a query and a document together."""
    if any(spec.name == PAIR_SCORE for spec in signature.outputs):
        return True
    return all(len(spec.shape or ()) == 1 or fixed(spec, -1) in (1, 2) for spec in signature.outputs)


def _queries_and_documents(collection: Collection, data_options: DataOptions) -> Corpus:
    """Each with its prompt, as sentence-transformers' `encode_query` and `encode_document` choose it."""
    home = data_options.tokenizer if isinstance(data_options.tokenizer, str) else ""
    prompts = read_config(Path(home, "config_sentence_transformers.json")).get("prompts") if home else None
    if not isinstance(prompts, dict) or (data_options.prompt and data_options.prompt not in prompts.values()):
        prompts = {}
    for_queries = prompts.get("query", data_options.prompt) or ""
    names = (name for name in ("document", "passage", "corpus") if name in prompts)
    for_documents = prompts.get(next(names, ""), data_options.prompt) or ""
    counts = f"{len(collection.queries):,} queries and {len(collection.documents):,} documents"
    assume("collection", f"{counts}, {'with' if any(collection.relevant) else 'without'} judgments")
    if for_queries or for_documents:
        assume("prompt", f"{for_queries!r} for queries, and {for_documents!r} for documents")
    queries = [(for_queries + text, None) for text in collection.queries]
    documents = [(for_documents + text, None) for text in collection.documents]
    return Corpus([queries, documents])


def text_samples(name: str, corpus: Corpus, signature: Signature, data_options: DataOptions) -> SampleSet:
    inputs, notes = _TokenInputs(name, signature, data_options), list(corpus.notes)
    tokenizer, limit = inputs.tokenizer, inputs.limit
    if inputs.fixed_length and (data_options.max_length or 0) > inputs.fixed_length:
        raise InputError(
            f"--max-length is {data_options.max_length}, and the model takes exactly {limit} tokens."
        )
    if _is_decoder(signature, tokenizer, data_options):
        if data_options.prompt:
            raise InputError("A language model reads running text, which takes no --prompt. Leave it out.")
        length = data_options.max_length or inputs.fixed_length or min(_WINDOW, limit or _WINDOW)
        return _windows(name, corpus, inputs, length)
    most = data_options.max_length or limit or tokenizer.usual_length or _USUAL_LIMIT
    if not data_options.max_length:
        why = "the model's limit" if limit else "since nothing gives the model's limit"
        assume("tokens", f"the {'last' if tokenizer.cuts_left else 'first'} {most:,} of each text, {why}")

    prompt = data_options.prompt or ""
    collection = corpus.collection
    if collection and _scores_pairs(signature):
        assume("collection", "each query is paired with its relevant documents, and some others")
        corpus = Corpus([list(collection.pairs())])
        collection = None
    elif collection:
        corpus = _queries_and_documents(collection, data_options)
        prompt = ""
    finds_answers = any("start_logit" in spec.name.lower() for spec in signature.outputs)

    def kept(whole: Any, size: int) -> Any:
        return whole[-size:] if tokenizer.cuts_left else whole[:size]

    def shortened(text: Text) -> Text:
        first, *second = [text] if isinstance(text, str) else text
        parts = [kept(part, most * _CHARACTERS_A_TOKEN) for part in (prompt + first, *second)]
        return (parts[0], parts[1]) if second else parts[0]

    # Questions on one passage stay on one side of the split, as do the documents of one query.
    keys, groups, _, fingerprint = _survey((text for text, _ in corpus.documents()), most, int(finds_answers))
    judgments = collection.labels() if collection else None
    groups = collection.groups() if collection else groups

    def fetch(numbers: Sequence[int]) -> Iterator[tuple[int, Unit]]:
        wanted = set(numbers)
        chosen = [
            (number, shortened(text), label)
            for number, (text, label) in enumerate(corpus.documents())
            if number in wanted
        ]
        cells = [label for _, _, label in chosen if label is not None]
        labels = None
        if judgments is not None:
            labels = judgments[[number for number, _, _ in chosen]]
        elif corpus.has_answers:
            labels = np.array(cells, str) if finds_answers and len(cells) == len(chosen) else None
        elif len(cells) == len(chosen):  # a model that writes has reference texts
            labels = (
                np.array(cells, str)
                if data_options.generation_config
                else encode_labels(cells, data_options.class_names)
            )
        for at, (number, text, _) in enumerate(chosen):
            ids, segments = (kept(side, most) for side in tokenizer.encode(text, most))
            if ids:
                yield number, inputs.unit(ids, segments, None if labels is None else labels[at : at + 1])

    sizes, batch = np.ones(len(keys), np.int64), inputs.fixed_batch
    return SampleSet(
        sizes, fingerprint, fetch, inputs.collate, notes, batch, keys=keys, groups=groups, length_limit=limit
    )

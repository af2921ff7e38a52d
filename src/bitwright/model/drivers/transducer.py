"""An offline, stateless transducer: an encoder, a decoder and a joiner, as icefall exports them.

It is run as sherpa-onnx's greedy search runs it. Inputs and outputs are known by their order, and not by
their names:

    encoder(features [N, T, C], lengths [N]) -> vectors [N, frames, D], lengths [N]
    decoder(the last tokens [N, context_size]) -> vectors [N, D]
    joiner(an encoder's vector [N, D], a decoder's vector [N, D]) -> logits [N, vocab_size]
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bitwright.backends import Session
from bitwright.data.roles import fixed, quoted
from bitwright.graph.load import Loaded
from bitwright.model.drivers.base import Driver, Loop, Role
from bitwright.records import Array, Batch, DataOptions, Run, Signature, Tensors, TensorSpec
from bitwright.support.errors import InputError
from bitwright.support.events import assume
from bitwright.support.scratch import Scratch

BLANK = 0
PATH = "float_path"
"""An input of the teacher-forced pass, [samples, frames]: what the float model emitted, or the blank."""
UNKNOWN = "unknown_token"
"""Another, [samples]: the id of `<unk>`, which the search takes for a blank. Without one, it is `BLANK`."""
OFFSETS = (0, -1, 1)
"""The joiner scores each frame after as many tokens as the float model had emitted, one fewer and one more.

So the pass also shows what a candidate does next, when it emits a token a few frames late or early.
"""
LOGITS = "logits"
"""The output of the teacher-forced pass, [offsets * samples * frames, vocab_size]."""
OWN_PATH = "own_path"
"""A further output in use, [samples, frames]: what the model's own search emitted, or the blank."""

_ENCODER = Role("encoder", "encoder")
_DECODER = Role("decoder", "decoder", repeats=True)
_JOINER = Role("joiner", "joiner", repeats=True)
_ENCODED = "encoder_out"
_DECODED = "decoder_out"
_NO_TOKEN = -1  # fills the first context, before its one blank
_TOKENS_FILE = "tokens.txt"
_HOTWORD_FILES = ("bpe.model", "bpe.vocab")  # with which sherpa-onnx spells the words that a user boosts
_GRAPH_FILE = re.compile(r"(?P<before>([^/]*/)?[^/]*?)(?P<stem>encoder|decoder|joiner)(?P<after>[^/]*\.onnx)")
_NARROWED = re.compile(r"[._-](u?int\d|fp16|quantized)\b")  # as in encoder-epoch-99-avg-1.int8.onnx
_ALONE = "name one ONNX file, to quantize it alone"
_AGAIN = "Export the model again, with icefall's export-onnx.py."


class Transducer(Driver):
    """Its decisions are a symbol for each of the encoder's frames: a token, or the blank.

    Each utterance runs by itself, cut to its length. No mask could keep padding out of the statistics, since
    such encoders convolve over time and work at several frame rates.
    """

    roles = (_ENCODER, _DECODER, _JOINER)
    adds_inputs = True
    writes_tokens = True

    def __init__(self, graphs: Sequence[Loaded], options: DataOptions) -> None:
        if (options.samples_per_run or 1) > 1:
            raise InputError("A transducer runs one utterance at a time. Leave out --samples-per-run.")
        super().__init__(graphs, replace(options, samples_per_run=1))
        if options.language:
            raise InputError("A transducer cannot be told its language. Leave out --language.")
        encoder, decoder, _ = self.graphs
        self._context_size = _stated_count(decoder, "context_size")
        self._unknown = _unknown_token(encoder.files[0].with_name(_TOKENS_FILE))

    @classmethod
    def find(cls, files: Sequence[str]) -> list[str]:
        if not _look_like_a_transducer(files):
            return []
        graphs = _float_graphs(files, [role.stem for role in cls.roles])
        home = posixpath.dirname(graphs[0])
        tokens = posixpath.join(home, _TOKENS_FILE)
        if tokens not in files:
            raise InputError(f"The transducer has no {tokens}. Copy its list of tokens beside its graphs.")
        for_hotwords = [posixpath.join(home, name) for name in _HOTWORD_FILES]
        return [*graphs, tokens, *(file for file in for_hotwords if file in files)]

    @classmethod
    def load_graphs(cls, paths: Sequence[Path], scratch: Scratch) -> list[Loaded]:
        encoder, decoder, joiner = super().load_graphs(paths, scratch)
        _refuse_other_kinds(encoder, decoder, joiner)
        _check_that_they_fit(encoder, decoder, joiner)
        return [encoder, decoder, joiner]

    def _signature_of(self, role: Role) -> Signature:
        return self.graphs[self.roles.index(role)].signature

    @cached_property
    def signature(self) -> Signature:
        features = self.data_signature.inputs[0]
        samples = features.shape[0] if features.shape else None
        path = TensorSpec(PATH, np.dtype(np.int64), (samples, "frames"))
        unknown = TensorSpec(UNKNOWN, np.dtype(np.int64), (samples,))
        logits = replace(self._signature_of(_JOINER).outputs[0], name=LOGITS)
        operators = frozenset[str]().union(*(graph.signature.operators for graph in self.graphs))
        return Signature((*self.data_signature.inputs, path, unknown), (logits,), operators=operators)

    def as_fed(self, batch: Batch) -> Batch:
        features, lengths = (spec.name for spec in self.data_signature.inputs)
        given = batch.inputs[features]
        stated = batch.inputs[lengths]
        if stated.shape != (1,) or not 0 < stated[0] <= given.shape[1]:
            raise InputError(
                f"{lengths!r} is {stated.tolist()} for sample {batch.ids[0]}, which has {given.shape[1]} "
                f"frames in {features!r}. Give each sample's number of frames, without its padding."
            )
        unpadded = np.ascontiguousarray(given[:, : stated[0]])
        return replace(batch, inputs={features: unpadded, lengths: stated})

    def announce(self) -> None:
        assume("decoding", "greedy search with one symbol a frame, on one utterance at a time")

    # The teacher-forced pass

    def results(self, role: Role) -> Mapping[str, str]:
        names = {_ENCODER: _ENCODED, _DECODER: _DECODED, _JOINER: LOGITS}
        return {self._signature_of(role).outputs[0].name: names[role]}

    def feeds(self, role: Role, tensors: Tensors) -> Tensors:
        if role == _ENCODER:
            return tensors
        paths = tensors[PATH]
        if role == _DECODER:
            contexts = [self._contexts(path[path != BLANK]) for path in paths]
            return self._named(_DECODER, np.concatenate(contexts))
        encoded = tensors[_ENCODED][:, : paths.shape[1]]
        by_frame = encoded.reshape(-1, encoded.shape[-1])
        decoded = tensors[_DECODED][_context_rows(paths)]
        return self._named(_JOINER, np.tile(by_frame, (len(OFFSETS), 1)), decoded)

    def _named(self, role: Role, *arrays: Array) -> Tensors:
        """A graph's inputs by name, from their order."""
        specs = self._signature_of(role).inputs
        return {spec.name: np.asarray(array, spec.dtype) for spec, array in zip(specs, arrays, strict=True)}

    def _contexts(self, tokens: Array) -> Array:
        """[tokens + 1, context_size]: what the decoder reads at the start, and after each of the tokens."""
        start = [_NO_TOKEN] * (self._context_size - 1) + [BLANK]
        return sliding_window_view(np.concatenate([start, tokens]), self._context_size).copy()

    def decide(self, sessions: Sequence[Session], batches: Sequence[Batch]) -> list[Array]:
        paths = []
        for batch in batches:
            for frames in self._encode(sessions[0], batch.inputs):
                paths.append(self._greedy_search(sessions, frames))
        return paths

    def with_decisions(self, batch: Batch, decisions: Sequence[Array]) -> Batch:
        added = {PATH: np.stack(decisions), UNKNOWN: np.full(batch.size, self._unknown, np.int64)}
        return replace(batch, inputs={**batch.inputs, **added})

    # In use

    def _encode(self, encoder: Session, inputs: Tensors) -> Array:
        """[samples, frames, D], for utterances of one length."""
        outputs = encoder(inputs)
        vectors, lengths = (outputs[spec.name] for spec in self.data_signature.outputs)
        return vectors[:, : lengths.min()]

    def _run(self, sessions: Sequence[Session], role: Role, feeds: Tensors) -> Array:
        outputs = sessions[self.roles.index(role)](feeds)
        return outputs[self._signature_of(role).outputs[0].name]

    def _greedy_search(self, sessions: Sequence[Session], encoded: Array) -> Array:
        """From one utterance's [frames, D] to the token or the blank that is emitted at each, [frames]."""
        path = np.full(len(encoded), BLANK, np.int64)
        context = self._contexts(path[:0])
        decoded = self._run(sessions, _DECODER, self._named(_DECODER, context))
        for frame, vector in enumerate(encoded):
            symbol = self._run(sessions, _JOINER, self._named(_JOINER, vector[None], decoded)).argmax()
            if symbol not in (BLANK, self._unknown):
                path[frame] = symbol
                context = np.append(context[:, 1:], [[symbol]], axis=1)
                decoded = self._run(sessions, _DECODER, self._named(_DECODER, context))
        return path

    def in_use(self, sessions: Sequence[Session]) -> Run:
        def run(inputs: Tensors) -> Tensors:
            encoded = self._encode(sessions[0], inputs)
            tensors = {**inputs, _ENCODED: encoded}
            tensors[_DECODED] = self._run(sessions, _DECODER, self.feeds(_DECODER, tensors))
            logits = self._run(sessions, _JOINER, self.feeds(_JOINER, tensors))
            paths = [self._greedy_search(sessions, frames) for frames in encoded]
            return {LOGITS: logits, OWN_PATH: np.stack(paths)}

        return run

    def loops(self, sessions: Sequence[Session], inputs: Tensors, decisions: int) -> tuple[Loop, ...]:
        """The steps are those of the utterance that is encoded, and so not of a typical one."""
        paths = inputs[PATH]
        samples, frames = paths.shape
        tokens = paths[0][paths[0] != BLANK]
        decoder_feeds = self._named(_DECODER, np.tile(self._contexts(tokens)[-1], (samples, 1)))
        decoded = self._run(sessions, _DECODER, decoder_feeds)
        joiner_feeds = self._named(_JOINER, decoded, decoded)  # an encoder's vectors have the same shape
        return (
            Loop(_DECODER, decoder_feeds, steps=len(tokens) + 1, rows=samples),
            Loop(_JOINER, joiner_feeds, steps=frames, rows=samples),
        )

    def timed(
        self, sessions: Sequence[Session], inputs: Tensors, loops: Sequence[Loop]
    ) -> Callable[[], object]:
        def call() -> None:
            sessions[0](inputs)
            for session, loop in zip(sessions[1:], loops, strict=True):
                for _ in range(loop.steps):
                    session(loop.feeds)

        return call


def _context_rows(paths: Array) -> Array:
    """[offsets * samples * frames]: for each row of the joiner, its place among all samples' contexts."""
    emits = paths != BLANK
    emitted_before = emits.cumsum(axis=1) - emits
    token_counts = emits.sum(axis=1, keepdims=True)
    context_counts = token_counts + 1
    first_rows = context_counts.cumsum(axis=0) - context_counts
    rows = [first_rows + np.clip(emitted_before + offset, 0, token_counts) for offset in OFFSETS]
    return np.ravel(rows)


# Finding and checking the files


def _look_like_a_transducer(files: Sequence[str]) -> bool:
    """Two of its graphs do. But other models have an encoder and a decoder, so those need the tokens too."""
    stems = {match["stem"] for match in map(_GRAPH_FILE.fullmatch, files) if match}
    has_tokens = any(posixpath.basename(file) == _TOKENS_FILE for file in files)
    return len(stems) > 1 and (_JOINER.stem in stems or has_tokens)


def _float_graphs(files: Sequence[str], stems: Sequence[str]) -> list[str]:
    """The files of one export, whose names differ only in these stems."""
    exports: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for match in map(_GRAPH_FILE.fullmatch, files):
        if match and not _NARROWED.search(match["after"]):
            exports[match["before"], match["after"]][match["stem"]] = match.string

    complete = [export for export in exports.values() if len(export) == len(stems)]
    if len(complete) == 1:
        return [complete[0][stem] for stem in stems]
    if complete:
        encoders = quoted(export[_ENCODER.stem] for export in complete)
        raise InputError(
            f"The folder holds several transducers, with the encoders {encoders}. Put the three graphs of "
            f"one in a folder of their own, with {_TOKENS_FILE}."
        )
    nearest = max(exports.values(), key=len, default={})
    missing = " or ".join(stem for stem in stems if stem not in nearest)
    beside = f" beside {quoted(nearest.values())}" if nearest else ""
    raise InputError(
        f"The folder has no float {missing}{beside}. A transducer needs an encoder, a decoder and a joiner "
        "that are not yet quantized, under names that are otherwise the same. Add what the folder lacks, "
        f"or {_ALONE}."
    )


def _metadata(graph: Loaded) -> dict[str, str]:
    return {entry.key: entry.value for entry in graph.proto.metadata_props}


def _stated_count(decoder: Loaded, key: str) -> int:
    value = _metadata(decoder).get(key, "")
    if not value.isdecimal() or int(value) == 0:
        raise InputError(f"{decoder.files[0]} does not state its {key} in its metadata. {_AGAIN}")
    return int(value)


def _unknown_token(path: Path) -> int:
    """Each line of the file is a token and its id."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    for line in lines:
        match line.split():
            case [b"<unk>", number] if number.isdigit():
                return int(number)
    return BLANK


def _refuse_other_kinds(encoder: Loaded, decoder: Loaded, joiner: Loaded) -> None:
    if len(decoder.signature.inputs) > 1:
        raise InputError(
            f"{decoder.files[0]} carries a state, as NeMo's decoders do, and only stateless transducers are "
            f"supported. Use one of icefall's, or {_ALONE}."
        )
    if "decode_chunk_len" in _metadata(encoder) or len(encoder.signature.inputs) > 2:
        raise InputError(
            f"{encoder.files[0]} is the encoder of a streaming transducer, and only offline ones are "
            "supported. Export it with icefall's export-onnx.py and not export-onnx-streaming.py, "
            f"or {_ALONE}."
        )
    for graph, ranks, output_count in ((encoder, [3, 1], 2), (decoder, [2], 1), (joiner, [2, 2], 1)):
        signature = graph.signature
        found_ranks = [len(spec.shape or ()) for spec in signature.inputs]
        if found_ranks != ranks or len(signature.outputs) != output_count:
            inputs = quoted(spec.name for spec in signature.inputs)
            outputs = quoted(spec.name for spec in signature.outputs)
            raise InputError(
                f"{graph.files[0]} takes {inputs} and gives {outputs}, which is not how sherpa-onnx runs it. "
                f"{_AGAIN}"
            )


def _check_that_they_fit(encoder: Loaded, decoder: Loaded, joiner: Loaded) -> None:
    features = encoder.signature.inputs[0]
    (contexts,) = decoder.signature.inputs
    encoded, decoded = joiner.signature.inputs
    takes_one_utterance = fixed(features, 0) in (None, 1)
    if not takes_one_utterance or fixed(features, 1) or fixed(contexts, 0) or fixed(encoded, 0):
        raise InputError(
            f"The transducer's graphs fix the size of a batch, or the number of frames. {_AGAIN}"
        )

    sizes = {
        "the encoder's width": (fixed(encoder.signature.outputs[0], -1), fixed(encoded, -1)),
        "the decoder's width": (fixed(decoder.signature.outputs[0], -1), fixed(decoded, -1)),
        "context_size": (_stated_count(decoder, "context_size"), fixed(contexts, -1)),
        "vocab_size": (_stated_count(decoder, "vocab_size"), fixed(joiner.signature.outputs[0], -1)),
    }
    for what, (given, expected) in sizes.items():
        if given and expected and given != expected:
            raise InputError(
                f"The transducer's graphs disagree on {what}, which is {given} and {expected}, so they are "
                f"not of one model. {_AGAIN}"
            )

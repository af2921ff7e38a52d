"""A small transducer that is trained with NumPy, saved as icefall exports one, and searched naively."""

import numpy as np
import onnx
from graphs import Net, session
from scipy.special import softmax

BANDS, HIDDEN, WIDTH, VOCABULARY, CONTEXT = 80, 96, 96, 48, 2
UNKNOWN = 1
GRAPHS = ("encoder", "decoder", "joiner")
SYMBOLS = ["<blk>", "<unk>", *(f"t{token}" for token in range(2, VOCABULARY))]
SPECTRA = np.random.default_rng(0).standard_normal((VOCABULARY, BANDS))


def alignment(rng):
    """The token that is spoken in each frame, or 0 in a pause. No token comes twice."""
    frames = [0] * rng.integers(1, 4)
    for token in 1 + rng.permutation(VOCABULARY - 1)[: rng.integers(4, 12)]:
        frames += [token] * rng.integers(5, 8) + [0] * rng.integers(0, 3)
    return np.array(frames)


def spoken(frames, rng):
    """[frames, bands]. Each sound swells, so that it is hard to tell when it begins."""
    loudness = np.ones(len(frames))
    starts = np.flatnonzero(np.diff(frames, prepend=-1))
    loudness[starts] = rng.random(len(starts))
    clean = SPECTRA[frames] * loudness[:, None]
    return (clean + 0.8 * rng.standard_normal(clean.shape)).astype(np.float32)


def utterances(count, seed):
    rng = np.random.default_rng(seed)
    alignments = [alignment(rng) for _ in range(count)]
    return [spoken(frames, rng) for frames in alignments], alignments


def padded(features, value=0.0):
    lengths = np.array([len(each) for each in features])
    rows = [
        np.pad(each, [(0, lengths.max() - len(each)), (0, 0)], constant_values=value) for each in features
    ]
    return {"x": np.stack(rows), "x_lens": lengths}


def _examples(features, alignments):
    """Pairs of frames, each with a context and the right symbol: a token until it is emitted, then blanks."""
    rows = []
    for sound, frames in zip(features, alignments, strict=True):
        history = [-1, 0]
        for step, token in enumerate(frames[1::2]):
            pair = sound[2 * step : 2 * step + 2].T.ravel()
            if token > UNKNOWN:
                if token != history[-1]:
                    history.append(token)
                rows.append((pair, history[-3:-1], token))
            rows.append((pair, history[-2:], UNKNOWN if token == UNKNOWN else 0))
    return map(np.array, zip(*rows, strict=True))


def train(features, alignments, steps=700):
    """Adam, on the cross entropy of each frame."""
    pairs, contexts, labels = _examples(features, alignments)
    mean, spread = pairs.mean(0), pairs.std()
    pairs = (pairs - mean) / spread
    net = Net(1)
    shapes = {
        "front": (2 * BANDS, HIDDEN),
        "project": (HIDDEN, WIDTH),
        "table": (VOCABULARY, WIDTH),
        "mix": (CONTEXT * WIDTH, WIDTH),
        "head": (WIDTH, VOCABULARY),
    }
    w = {name: net.random(*shape, scale=shape[0] ** -0.5) for name, shape in shapes.items()}
    momentum, power = dict.fromkeys(w, 0), dict.fromkeys(w, 0)
    for step in range(steps):
        rows = net.rng.integers(len(labels), size=128)
        one_hot = (
            (contexts[rows, :, None] == np.arange(VOCABULARY)).astype(np.float32).reshape(-1, VOCABULARY)
        )
        hidden = np.maximum(pairs[rows] @ w["front"], 0)
        embedded = (one_hot @ w["table"]).reshape(len(rows), -1)
        joined = np.tanh(hidden @ w["project"] + embedded @ w["mix"])
        error = softmax(joined @ w["head"], axis=1)
        error[np.arange(len(rows)), labels[rows]] -= 1
        inner = error @ w["head"].T * (1 - joined**2)
        gradients = {
            "front": pairs[rows].T @ (inner @ w["project"].T * (hidden > 0)),
            "project": hidden.T @ inner,
            "table": one_hot.T @ (inner @ w["mix"].T).reshape(-1, WIDTH),
            "mix": embedded.T @ inner,
            "head": joined.T @ error,
        }
        for name, gradient in gradients.items():
            momentum[name] = 0.9 * momentum[name] + 0.1 * gradient
            power[name] = 0.99 * power[name] + 0.01 * gradient**2
            w[name] -= 0.01 * (1 - step / steps) * momentum[name] / (np.sqrt(power[name]) + 1e-8)
    return w | {"front": w["front"] / spread, "bias": -mean @ w["front"] / spread}


def _encoder(w):
    """Like icefall's, it runs only on a batch that is as long as its longest utterance."""
    net = Net(opset=13)
    x = net.input("x", "N", "T", BANDS)
    lengths = net.input("x_lens", "N", dtype=np.int64)
    places = net.op("Range", 0, net.op("ReduceMax", lengths, keepdims=0), 1)
    real = net.op(
        "Cast", net.op("Less", places, net.op("Unsqueeze", lengths, [1])), to=onnx.TensorProto.FLOAT
    )
    x = net.op("Mul", net.op("Transpose", x, perm=[0, 2, 1]), net.op("Unsqueeze", real, [1]))
    x = net.op("Conv", x, w["front"].T.reshape(HIDDEN, BANDS, 2), w["bias"], strides=[2], name="front")
    x = net.op("MatMul", net.op("Transpose", net.op("Relu", x), perm=[0, 2, 1]), w["project"], name="project")
    net.output(x, "N", "frames", WIDTH, name="encoder_out")
    return net.output(net.op("Div", lengths, 2), "N", dtype=np.int64, name="encoder_out_lens")


def _decoder(w):
    net = Net(opset=13)
    y = net.input("y", "N", CONTEXT, dtype=np.int64)
    real = net.op("Cast", net.op("GreaterOrEqual", y, 0), to=onnx.TensorProto.FLOAT)
    x = net.op("Mul", net.op("Gather", w["table"], y, name="table"), net.op("Unsqueeze", real, [2]))
    return net.output(
        net.op("MatMul", net.op("Flatten", x), w["mix"], name="mix"), "N", WIDTH, name="decoder_out"
    )


def _joiner(w):
    net = Net(opset=13)
    x = net.op("Add", net.input("encoder_out", "N", WIDTH), net.input("decoder_out", "N", WIDTH))
    return net.output(
        net.op("MatMul", net.op("Tanh", x), w["head"], name="head"), "N", VOCABULARY, name="logit"
    )


METADATA = {
    "encoder": {"model_type": "zipformer2", "version": "1"},
    "decoder": {"context_size": str(CONTEXT), "vocab_size": str(VOCABULARY)},
    "joiner": {"joiner_dim": str(WIDTH)},
}


def export(weights, folder):
    folder.mkdir(exist_ok=True)
    for stem, build in zip(GRAPHS, (_encoder, _decoder, _joiner), strict=True):
        model = build(weights).model()
        onnx.helper.set_model_props(model, METADATA[stem])
        onnx.save(model, folder / f"{stem}-epoch-99-avg-1.onnx")
        (folder / f"{stem}-epoch-99-avg-1.int8.onnx").write_text("never read")
    (folder / "tokens.txt").write_text("".join(f"{symbol} {token}\n" for token, symbol in enumerate(SYMBOLS)))
    return folder


def graph_files(folder):
    """An export's, or a result's."""
    suffix = "" if (folder / "joiner.onnx").exists() else "-epoch-99-avg-1"
    return [folder / f"{stem}{suffix}.onnx" for stem in GRAPHS]


def transcribe(folder, features):
    """Each utterance's tokens, by greedy search."""
    encoder, decoder, joiner = map(session, graph_files(folder))
    transcripts = []
    for sound in features:
        tokens = [-1, 0]
        for frame in encoder.run(None, {"x": sound[None], "x_lens": np.array([len(sound)])})[0][0]:
            (decoded,) = decoder.run(None, {"y": np.array([tokens[-2:]])})
            best = joiner.run(None, {"encoder_out": frame[None], "decoder_out": decoded})[0].argmax()
            if best > UNKNOWN:
                tokens.append(int(best))
        transcripts.append(tokens[2:])
    return transcripts


def error_rate(references, transcripts):
    """In percent."""
    edits = 0
    for reference, transcript in zip(references, transcripts, strict=True):
        row = list(range(len(transcript) + 1))
        for done, wanted in enumerate(reference, 1):
            above, row = row, [done]
            for place, found in enumerate(transcript):
                row.append(min(row[-1] + 1, above[place + 1] + 1, above[place] + (found != wanted)))
        edits += row[-1]
    return 100 * edits / sum(map(len, references))

"""One real pretrained model, named as a user would name it."""

from pathlib import Path

import numpy as np
import pytest
from graphs import kernels, session
from huggingface_hub import hf_hub_download
from scipy.stats import spearmanr

import bitwright
from bitwright.data.text.tokenizer import Tokenizer

NAME = "Xenova/all-MiniLM-L6-v2"
SENTENCES = (Path(__file__).parents[2] / "examples" / "sentences.txt").read_text("utf-8").splitlines()


def similarities(path, texts):
    tokenizer, model, vectors = Tokenizer(NAME), session(path), []
    for text in texts:
        ids = np.array([tokenizer.encode(text)[0]])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        vectors.append(model.run(None, inputs)[0][0].mean(axis=0))
    return np.corrcoef(vectors)[np.triu_indices(len(texts), 1)]


@pytest.mark.filterwarnings("ignore::bitwright.BitwrightWarning")
def test_minilm_keeps_its_ranking_of_sentences_that_it_never_saw(tmp_path):
    try:
        original = hf_hub_download(NAME, "onnx/model.onnx")
    except Exception as error:
        pytest.skip(f"needs the Hugging Face hub, which did not answer ({type(error).__name__})")
    unseen = SENTENCES[::6]
    result = bitwright.quantize(NAME, [text for text in SENTENCES if text not in unseen], effort="quick")
    path = result.save(tmp_path / "out")
    assert result.report["metric"]["name"] == "embedding"
    assert path.stat().st_size < Path(original).stat().st_size / 4.3  # 8 bits would give under 4
    assert kernels(path)["MatMulIntegerToFloat"] >= 12
    found, wanted = similarities(path, unseen), similarities(original, unseen)
    # The budget is on pairs from the whole range of similarity. The report gives random pairs beside it.
    levels = np.linspace(*np.quantile(wanted, (0.001, 0.999)), 1000)
    even = np.abs(wanted - levels[:, None]).argmin(axis=1)
    assert spearmanr(found[even], wanted[even])[0] > 0.99
    reported = result.report["accuracy"]["details"]["random_pairs_drop"]
    assert reported / 2 < 100 * (1 - spearmanr(found, wanted)[0]) < 1.2 * reported

"""An export is the PyTorch model on every input, or is refused; and a small model of each kind exports."""

import numpy as np
import onnxruntime
import pytest
import soundfile
from data.samples import bert_folder, sentences
from models.tiny import SIZES, TEXT, marian_tokenizer, outputs
from PIL import Image

import bitwright
from bitwright import BitwrightWarning, InputError

pytestmark = pytest.mark.filterwarnings("ignore:There are only", "ignore:The longest")


def big_bird(transformers):
    """Its attention is sparse past 72 tokens, and is swapped for good when it sees fewer."""
    config = transformers.BigBirdConfig(
        **TEXT, block_size=8, num_random_blocks=2, max_position_embeddings=128
    )
    return transformers.BigBirdModel(config)


@pytest.mark.torch
def test_a_branch_that_only_long_texts_take_is_found_and_the_model_left_as_it_was(transformers, tmp_path):
    model = big_bird(transformers)
    with pytest.raises(InputError, match=r"at 128 tokens.*% off.*--max-length"):
        bitwright.export(model, tmp_path / "model.onnx")
    assert model.encoder.layer[0].attention.attention_type == "block_sparse"
    assert not list(tmp_path.iterdir())


@pytest.mark.heavy
def test_a_user_whose_texts_are_shorter_is_told_of_it(transformers, tmp_path):
    big_bird(transformers).save_pretrained(bert_folder(tmp_path / "m", tokenizer_class="BertTokenizer"))
    with pytest.warns(BitwrightWarning, match="only up to your --max-length of 72"):
        bitwright.export(tmp_path / "m", tmp_path / "out", data=sentences(8), max_length=72)
    with pytest.raises(InputError, match="at 100 tokens"):
        bitwright.export(tmp_path / "m", tmp_path / "out", max_length=100)


def branching(torch, condition):
    class Branching(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * (2 if condition(x) else 1)

    return Branching(64, 64)


@pytest.mark.torch
@pytest.mark.parametrize("condition", [lambda x: x.shape[1] > 3000, lambda x: x.shape[1] < 5])
def test_a_branch_that_the_data_never_takes_is_found(condition, torch, tmp_path):
    with pytest.raises(InputError, match="is not the PyTorch model"):
        bitwright.export(branching(torch, condition), tmp_path / "out", data=torch.randn(8, 9, 64))


@pytest.mark.torch
def test_a_branch_that_only_the_data_shows_is_found(torch):
    model = branching(torch, lambda x: x.shape[1] == 37)
    batches = [torch.randn(4, length, 64) for length in (9, 37, 37, 37, 37, 9)]
    with pytest.raises(InputError, match="on your data"):
        bitwright.quantize(model, batches, metric="error")


@pytest.mark.torch
def test_images_get_the_librarys_pixels_and_logits(torch, transformers, tmp_path):
    config = transformers.ViTConfig(**SIZES, image_size=16, patch_size=8, initializer_range=0.5)
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (6, 20, 30, 3), np.uint8)
    images = [Image.fromarray(each) for each in pixels]
    found = [row["logits"] for row in outputs(tmp_path, images)[0]]
    wanted = model(**processor(images, return_tensors="pt")).logits
    np.testing.assert_allclose(found, wanted.detach(), atol=1e-3)


def spectrogram_transformer(transformers):
    sizes = {"max_length": 32, "num_mel_bins": 16}
    config = transformers.ASTConfig(**SIZES, **sizes, initializer_range=0.5)
    return transformers.ASTForAudioClassification(config), transformers.ASTFeatureExtractor(**sizes)


def wav2vec2(transformers):
    convolutions = {"conv_dim": [8, 8], "conv_kernel": [10, 8], "conv_stride": [8, 8]}
    config = transformers.Wav2Vec2Config(**TEXT, **convolutions, num_conv_pos_embedding_groups=2)
    return transformers.Wav2Vec2ForCTC(config), transformers.Wav2Vec2FeatureExtractor()


def whisper_classifier(transformers):
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = transformers.WhisperConfig(d_model=16, encoder_layers=1, max_source_positions=50, **heads)
    return transformers.WhisperForAudioClassification(config), transformers.WhisperFeatureExtractor(
        chunk_length=1
    )


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(spectrogram_transformer, marks=pytest.mark.torch),
        pytest.param(wav2vec2, marks=pytest.mark.heavy),
        pytest.param(whisper_classifier, marks=pytest.mark.heavy),
    ],
)
@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_clips_get_the_librarys_features_and_logits(make, transformers, tmp_path):
    model, extractor = make(transformers)
    model.eval().save_pretrained(tmp_path)
    extractor.save_pretrained(tmp_path)
    sounds = np.random.default_rng(0).uniform(-0.5, 0.5, (4, 4800)).astype(np.float32)
    clips = [tmp_path / f"{number}.wav" for number in range(len(sounds))]
    for clip, sound in zip(clips, sounds, strict=True):
        soundfile.write(clip, sound, 16_000, "FLOAT")
    found = [row["logits"] for row in outputs(tmp_path, clips)[0]]
    wanted = model(**extractor(list(sounds), sampling_rate=16_000, return_tensors="pt")).logits
    np.testing.assert_allclose(found, wanted.detach(), atol=2e-3)


@pytest.mark.torch
def test_marian_is_exported_as_a_folder_that_its_tokenizer_loads_from(torch, transformers, tmp_path):
    home = tmp_path / "marian"
    home.mkdir()
    marian_tokenizer(transformers, home)
    layers = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    ids = {"vocab_size": 23, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.MarianConfig(
        d_model=16, init_std=0.5, max_position_embeddings=64, **layers, **heads, **ids
    )
    model = transformers.MarianMTModel(config).eval()
    model.save_pretrained(home)

    encoder, first_step, _ = bitwright.export(home, tmp_path / "out", data=sentences(8))

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    texts = dict(tokenizer(sentences(2), padding=True, return_tensors="np"))
    (states,) = onnxruntime.InferenceSession(encoder).run(None, texts)
    start = np.ones((2, 1), np.int64)
    step = {
        "input_ids": start,
        "encoder_hidden_states": states,
        "encoder_attention_mask": texts["attention_mask"],
    }
    (found,) = onnxruntime.InferenceSession(first_step).run(["logits"], step)
    tensors = {name: torch.from_numpy(array) for name, array in texts.items()}
    wanted = model(**tensors, decoder_input_ids=torch.from_numpy(start)).logits
    np.testing.assert_allclose(found, wanted.detach(), atol=1e-3)

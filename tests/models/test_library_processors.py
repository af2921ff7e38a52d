"""A processor that has code of its own is not taken for the library's class of the same name."""

import pytest

from bitwright import InputError
from bitwright.data.audio.features import extractor
from bitwright.data.images.library_processor import library_processor
from bitwright.records import DataOptions


def test_an_image_processor():
    mapped = {"AutoImageProcessor": "mine.ViTImageProcessor"}
    with pytest.raises(InputError, match=r"its own code.*mine\.ViTImageProcessor"):
        library_processor({"image_processor_type": "ViTImageProcessor", "auto_map": mapped})


def test_a_feature_extractor():
    mapped = {"AutoFeatureExtractor": "mine.Wav2Vec2FeatureExtractor"}
    with pytest.raises(InputError, match="its own code"):
        extractor(DataOptions(audio_processor={"sampling_rate": 16_000, "auto_map": mapped}))

"""Each runtime that a target is checked in. A test is skipped where its runtime cannot be started."""

import os
from pathlib import Path

import pytest

from bitwright import InputError, tuning
from bitwright.recipes.targets import TARGETS
from bitwright.support.scratch import Scratch

CHROMIUMS_VULKAN = Path("/usr/lib/chromium/vk_swiftshader_icd.json")


@pytest.fixture(scope="session")
def needs(tmp_path_factory):
    """Gives the target of a name."""
    refusals = {}

    def target_named(name):
        (target,) = (target for target in TARGETS if target.name == name)
        if name not in refusals:
            try:
                refusals[name] = target.backend.require(Scratch(tmp_path_factory.mktemp("start")))
            except InputError as error:
                refusals[name] = str(error)
        if refusals[name]:
            pytest.skip(refusals[name])
        return target

    with pytest.MonkeyPatch.context() as patch:
        if CHROMIUMS_VULKAN.exists() and "VK_ICD_FILENAMES" not in os.environ:
            patch.setenv("VK_ICD_FILENAMES", str(CHROMIUMS_VULKAN))
        yield target_named


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    monkeypatch.setattr(tuning, "MOST_DEVICE_SAMPLES", 4)


@pytest.fixture
def no_start(monkeypatch):
    """For tests of a target's graphs that never reach its device."""
    monkeypatch.setattr("bitwright.backends.onnx_runtime.stand_in.StandIn.require", lambda *_: None)

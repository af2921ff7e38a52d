"""The jobs' keywords, the commands' flags and the records that take them agree."""

import inspect
import pickle
from dataclasses import fields
from typing import get_args

import pytest
import typer.main

import bitwright
from bitwright.backends.cost_model import PROCESSORS
from bitwright.cli import app
from bitwright.jobs.keywords import DataKeywords, Keywords, keywords_of
from bitwright.metrics import NAMES
from bitwright.recipes.targets import TARGETS
from bitwright.records import DataOptions, Settings
from bitwright.records.settings import CHOICES

JOBS = ["quantize", "analyze", "calibrate", "compare"]
KEYWORDS = {keyword.name: keyword for keyword in keywords_of(Keywords)}
ONLY_FLAGS = {"as_json", "verbose"}
ONLY_KEYWORDS = {
    "progress",
    "class_names",
    "length_limit",
    "longest_side",
    "resample",
    "image_processor",
    "audio_processor",
    "generation_config",
    "voice_config",
    "model_config",
}


def flags_of(job):
    """By their keywords' names."""
    command = typer.main.get_command(app).commands[job]
    return {{"preset": "config"}.get(flag.name, flag.name): flag for flag in command.params}


def parameters_of(job):
    return inspect.signature(getattr(bitwright, job)).parameters


def test_keywords_flags_and_records_agree():
    data_options = {field.name for field in fields(DataOptions)}
    settings = {field.name for field in fields(Settings)} - {"configured", "timed_costs"}
    assert set(DataKeywords.__annotations__) == data_options
    assert set(KEYWORDS) == data_options | settings | {"max_error", "cache"}

    assert set(parameters_of("quantize")) - set(flags_of("quantize")) == ONLY_KEYWORDS
    for job in JOBS:
        saving = {"out"} if job == "quantize" else set()
        assert set(flags_of(job)) - set(parameters_of(job)) == ONLY_FLAGS | saving
        assert set(flags_of(job)) >= data_options - ONLY_KEYWORDS
        for name in set(flags_of(job)) & set(KEYWORDS):
            assert f"--{name.replace('_', '-')}" in flags_of(job)[name].opts


def test_every_choice_is_named():
    flags = flags_of("quantize")
    for name, choices in CHOICES.items():
        literal, _ = get_args(KEYWORDS[name].annotation)
        assert get_args(literal) == choices == tuple(flags[name].metavar.split("|"))
    for name, records in (("target", TARGETS), ("tune_for", PROCESSORS)):
        for record in records:
            assert f"`{record.name}`" in KEYWORDS[name].meaning
            assert record.name in f"{flags[name].metavar} {flags[name].help}"
    assert [name for name in NAMES if f" {name}," not in flags["metric"].help] == []


@pytest.mark.parametrize("job", JOBS)
def test_each_parameter_is_typed_and_documented_once(job):
    text = getattr(bitwright, job).__doc__
    for name, parameter in parameters_of(job).items():
        assert parameter.kind != parameter.VAR_KEYWORD
        assert parameter.annotation is not parameter.empty
        assert text.count(f"\n    {name}: ") == 1, name


@pytest.mark.parametrize("job", JOBS)
def test_a_typo_fails_before_anything_is_read(job):
    with pytest.raises(bitwright.InputError, match=r"no option 'tokeniser'\. Did you mean 'tokenizer'"):
        getattr(bitwright, job)("nowhere.onnx", "nowhere.npz", tokeniser=None)
    with pytest.raises(bitwright.InputError, match=rf"no option 'zzz'. help\(bitwright.{job}\)"):
        getattr(bitwright, job)("nowhere.onnx", "nowhere.npz", zzz=1)


def test_an_option_of_another_job_is_named_as_that():
    with pytest.raises(bitwright.InputError, match=r"`compare` has no option 'prefer'\. It steers"):
        bitwright.compare("a.onnx", "b.onnx", "nowhere.npz", prefer="size")


def test_a_pickle_of_release_0_1_finds_analyze():
    assert pickle.loads(b"cbitwright.jobs.quantize\nanalyze\n.") is bitwright.analyze
    assert pickle.loads(pickle.dumps(bitwright.quantize)) is bitwright.quantize

"""A run writes the same file whatever the clock says, and whatever the cache holds."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graphs import language_model, mlp, resnet

import bitwright
from bitwright import InputError
from bitwright.support.cache import Cache
from bitwright.support.scratch import Scratch

pytestmark = pytest.mark.usefixtures("no_benchmark")
COSTLY = {"calibrate", "measure sensitivity", "run the float model", "run on held-out data"}


def quantize(model, data, budget, **options):
    """The file and what was said of it, and the stages that were worked through."""
    stages = set()
    result = bitwright.quantize(model, data, budget, progress=lambda name, *_: stages.add(name), **options)
    said = {key: result.report[key] for key in ("accuracy", "layers", "front", "fallbacks")}
    return (result.model.SerializeToString(), said), stages


def test_the_clock_has_no_say(monkeypatch):
    net = resnet()
    first, _ = quantize(model := net.model(), data := net.data(), 8)
    ticks = itertools.accumulate(np.random.default_rng(0).lognormal(-5, 3, 10**5))
    monkeypatch.setattr(time, "perf_counter", lambda: next(ticks))
    assert quantize(model, data, 8)[0] == first


def test_tune_for_sets_the_estimates():
    net = mlp()
    model, data = net.model(), net.data()

    def fastest(kind):
        front = bitwright.analyze(model, data, tune_for=kind, batch_size=64)["front"]
        return max(point["estimated_faster"] for point in front)

    assert fastest("vnni") > 1.2 * fastest("avx2")
    with pytest.raises(InputError, match="avx2, avx512, vnni"):
        fastest("z80")


@pytest.mark.parametrize(
    ("make", "metric", "budget"), [(mlp, "class", 2), (resnet, "error", 9), (language_model, "perplexity", 1)]
)
def test_a_cached_run_writes_what_a_fresh_one_does(make, metric, budget, tmp_path):
    net = make()
    model, data, later = net.model(), net.data(), {"metric": metric, "prefer": "size"}
    assert quantize(model, data, budget / 2, metric=metric, cache=tmp_path)[1] >= COSTLY
    found, stages = quantize(model, data, budget, cache=tmp_path, **later)
    assert not stages & COSTLY
    assert found == quantize(model, data, budget, **later)[0]


def test_what_a_result_depends_on_is_in_its_key(tmp_path):
    net = mlp()
    model, data = net.model(), net.data()

    def redone(model=model, data=data, **options):
        stages = set()
        options = {"metric": "error", "cache": tmp_path, "progress": lambda x, *_: stages.add(x)} | options
        bitwright.analyze(model, data, **options)
        return stages & COSTLY

    everything = redone()
    assert "calibrate" in everything
    assert redone() == set()
    assert redone(model=mlp(1).model()) == redone(data=net.data()) == redone(seed=1) == everything
    assert redone(metric="embedding") == redone(cpu="vnni") == everything - {"calibrate"}
    assert redone(keep_float="up") == {"measure sensitivity"}


def test_a_killed_run_goes_on_and_damaged_entries_are_computed_again(tmp_path):
    net = mlp()
    wanted, _ = quantize(model := net.model(), data := net.data(), 5)

    def interrupt(stage, *_):
        if stage == "try plan 1":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bitwright.quantize(model, data, 5, cache=tmp_path, progress=interrupt)
    found, stages = quantize(model, data, 5, cache=tmp_path)
    assert (found, stages & COSTLY) == (wanted, {"run on held-out data"})
    entries = sorted(tmp_path.iterdir())
    contents = [path.read_bytes() for path in entries]
    for number, (path, raw) in enumerate(zip(entries, contents, strict=True)):
        flipped = raw[:-400] + bytes(byte ^ 1 for byte in raw[-400:])
        path.write_bytes((raw[: len(raw) // 2], flipped, contents[number - 1], b"")[number % 4])
    with ThreadPoolExecutor(2) as pool:  # two runs share the folder
        runs = list(pool.map(lambda _: quantize(model, data, 5, cache=tmp_path), range(2)))
    assert [found for found, _ in runs] == [wanted, wanted]
    assert runs[0][1] | runs[1][1] >= COSTLY


def test_a_changed_value_in_an_entry_is_noticed(tmp_path):
    cache, values = Cache.at(tmp_path / "cache", Scratch(tmp_path)), np.arange(100_000.0)
    cache.kept("values", lambda: values)
    np.testing.assert_array_equal(cache.kept("values", lambda: None), values)
    (entry,) = cache.folder.iterdir()
    entry.write_bytes(entry.read_bytes().replace(values[500].tobytes(), values[7].tobytes()))
    assert cache.kept("values", lambda: "again") == "again"

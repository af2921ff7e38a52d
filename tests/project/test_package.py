"""The package as it is installed and imported."""

import os
import re
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from graphs import mlp, write
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

import bitwright

ROOT = Path(__file__).parents[2]
PUBLIC = [
    "AccPrecision",
    "AnalysisConfig",
    "BitwrightError",
    "BitwrightWarning",
    "BudgetError",
    "CalibStats",
    "EfficiencyWeights",
    "GradientStats",
    "InputError",
    "NdArrayQTensor",
    "NormalizationFactors",
    "Observer",
    "OutputError",
    "Plan",
    "Propagation",
    "QParams",
    "QuantMode",
    "QuantScheme",
    "QuantStore",
    "QuantValue",
    "QuantizationParams",
    "QuantizationType",
    "Result",
    "ScaleType",
    "analyze",
    "calibrate",
    "compare",
    "export",
    "tune",
    "inspect",
    "load_tensors",
    "pack",
    "quantize",
    "quantize_gguf",
    "save_tensors",
    "unpack",
]


def test_the_public_surface_is_the_listed_one():
    assert bitwright.__all__ == sorted(PUBLIC)
    page = (ROOT / "docs" / "reference" / "python.md").read_text("utf-8")
    for name in PUBLIC:
        assert getattr(bitwright, name).__name__ == name
        assert f"`{name}" in page


def test_the_version_is_the_newest_heading_of_the_changelog():
    releases = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
    assert releases[0] == bitwright.__version__
    assert releases == sorted(set(releases), key=Version, reverse=True)


def locked_versions(name):
    lines = (ROOT / "constraints" / name).read_text("utf-8").splitlines()
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+", line)] == []
    pins = [line.split("==") for line in lines]
    return {canonicalize_name(package): version for package, version in pins}


@pytest.mark.parametrize("name", ["test.txt", "torch.txt"])
def test_a_lock_file_holds_only_names_and_versions(name):
    assert locked_versions(name)


def test_the_lock_has_a_fitting_version_of_each_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    declared = list(project["dependencies"])
    for extra in ("boost", "dask", "media", "mpi", "openvino", "qnn", "webgpu", "dev"):
        declared += project["optional-dependencies"][extra]
    locked = locked_versions("test.txt")
    for requirement in map(Requirement, declared):
        name = canonicalize_name(requirement.name)
        if name != "bitwright":
            assert name in locked, "run `make lock`"
            assert locked[name] in requirement.specifier, "run `make lock`"


def test_import_and_help_load_nothing_heavy():
    script = "import sys, bitwright.cli as c; c.app(['quantize', '--help'], standalone_mode=False)"
    script += "; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--max-drop" in loaded
    assert not {"numpy", "numba", "onnx", "onnxruntime", "scipy"} & set(loaded.splitlines()[-1].split())


def test_the_wheel_runs_the_main_job_outside_the_checkout(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    python = tmp_path / "env" / "bin" / "python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-index",
        *tmp_path.glob("*.whl"),
    )
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    # This lends the dependencies. The link to the checkout is itself a .pth file, which is not followed.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import bitwright; print(bitwright.__file__)").startswith(str(site))
    assert (site / "bitwright" / "py.typed").exists()
    model, data = write(tmp_path, mlp())
    assert "smaller" in run(
        python.with_name("bitwright"), "quantize", model, "--data", data, "--metric", "error"
    )
    assert (tmp_path / "model.quantized.onnx").stat().st_size < model.stat().st_size / 3


def test_the_demo_without_a_network(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, ROOT / "examples" / "demo.py"]
    done = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True, check=True)
    assert "no network" in done.stdout
    assert "Metric   class" in done.stdout
    assert (tmp_path / "build" / "demo" / "model.onnx").exists()

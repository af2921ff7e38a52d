"""Small models, and versions of them that ONNX Runtime's own tools made."""

import numpy as np
import onnx
import pytest
from jobs.nets import cnn, mlp, static


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("examine")


@pytest.fixture(scope="session")
def rows():
    return {"x": np.random.default_rng(1).standard_normal((120, 32), np.float32)}


@pytest.fixture(scope="session")
def images():
    return {"x": np.random.default_rng(1).standard_normal((40, 3, 12, 12), np.float32)}


@pytest.fixture(scope="session")
def mlp_file(folder):
    onnx.save(mlp(), folder / "mlp.onnx")
    return folder / "mlp.onnx"


@pytest.fixture(scope="session")
def cnn_file(folder):
    onnx.save(cnn(), folder / "cnn.onnx")
    return folder / "cnn.onnx"


@pytest.fixture(scope="session", params=["QDQ", "QOperator"])
def static_cnn(request, cnn_file, images):
    return static(cnn_file, images, request.param)

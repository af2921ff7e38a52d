import pytest


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


@pytest.fixture
def transformers(torch):
    return pytest.importorskip("transformers")

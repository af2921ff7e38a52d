import importlib

import pytest


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """A test that takes the `torch` fixture runs in `make test`, unless it is marked as heavy."""
    for item in items:
        if "torch" in item.fixturenames and not item.get_closest_marker("heavy"):
            item.add_marker(pytest.mark.torch)


def pytest_runtest_setup(item):
    """A test that CI relies on fails without its libraries, where it would otherwise be skipped."""
    if item.get_closest_marker("torch"):
        for name in ("torch", "transformers"):
            importlib.import_module(name)


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


@pytest.fixture
def transformers(torch):
    return pytest.importorskip("transformers")

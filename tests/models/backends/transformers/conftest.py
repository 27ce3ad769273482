import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def thawed_afterwards():
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def frozen(thawed_afterwards):
    """Closing a model collects garbage, which takes 0.3 s if it goes through all of transformers."""
    gc.freeze()

import pytest
from tiny_llama import make_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("tiny-model"), layers=2, context=1024)

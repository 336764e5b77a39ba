import pytest

from support.servers import serving


@pytest.fixture(scope="module")
def client(qwen):
    with serving(qwen, served_model_name="tiny") as client:
        yield client

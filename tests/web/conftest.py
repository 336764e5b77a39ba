import pytest

from support.servers import openai_client, serving, tool_template


@pytest.fixture(scope="module")
def client(qwen):
    with serving(qwen, served_model_name="tiny") as client:
        yield client


@pytest.fixture(scope="module")
def official(client):
    return openai_client(client)


@pytest.fixture(scope="module")
def engine(start, tiny, tmp_path_factory):
    """Its template has tools and thinking."""
    with start(tiny("qwen2_vl"), chat_template=tool_template(tmp_path_factory)) as engine:
        yield engine

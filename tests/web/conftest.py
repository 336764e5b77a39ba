import shutil

import pytest
from safetensors.torch import load_file, save_file

from support.requests import noise
from support.servers import serving
from support.voice import ORACLE


@pytest.fixture(scope="module")
def client(qwen):
    with serving(qwen, served_model_name="tiny") as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        pytest.skip("there is no Chromium on the PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    devices = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    devices.append(f"--use-file-for-fake-audio-capture={ORACLE / 'inputs' / 'question.wav'}")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=quiet + devices)


@pytest.fixture
def visit(browser):
    """`visit(url)` is a new visitor, with cookies of their own. A script error on their page fails the test."""
    from support.visitors import Visitor

    visitors = []

    def arrive(url, **options):
        visitors.append(Visitor(browser, url, **options))
        return visitors[-1]

    yield arrive
    for visitor in visitors:
        visitor.context.close()
    assert [error for visitor in visitors for error in visitor.errors] == []


@pytest.fixture(scope="session")
def endless(tiny, tmp_path_factory):
    """A model that never ends its reply, since it can write only printable ASCII."""
    folder = shutil.copytree(tiny("qwen2_vl"), tmp_path_factory.mktemp("endless") / "model")
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][94:] = 0
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture
def picture(tmp_path):
    """In a format that browsers cannot show."""
    noise(560, 560).save(tmp_path / "picture.tiff")
    return tmp_path / "picture.tiff"

"""One browser and one server for all the page's tests: under a sub-path, with a login and an operator."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from safetensors.torch import load_file, save_file

from support.requests import noise
from support.scripted import Tap
from support.servers import showing
from support.visitors import ADA, PREFIX, ROOT_LOGIN, Visitor
from support.voice import ORACLE


@pytest.fixture(scope="package")
def server(endless):
    logins = {"auth": ":".join(ADA.values()), "operator": ":".join(ROOT_LOGIN.values())}
    with showing(endless, {"max_pixels": 500 * 28 * 28}, root_path=PREFIX, **logins) as (host, client):
        client.auth = tuple(ADA.values())
        yield host, client


@pytest.fixture
def host(server, endless):
    yield (host := server[0])
    if reload := host.reloading:
        assert reload.ended.wait(60)
    if host.engine.info.options != host.flags:
        assert host.reload(**vars(host.flags)).ended.wait(60)


@pytest.fixture
def client(server):
    return server[1]


@pytest.fixture
def url(client):
    return client.base_url.join(f"{PREFIX}/")


@pytest.fixture
def tap(host, monkeypatch):
    """Replies are "Yes." until the test writes another script."""
    monkeypatch.setattr(host.engine, "submit", (tap := Tap(host.engine)).submit)
    tap.script = ["Yes."]
    return tap


@pytest.fixture
def arrive(visit, url):
    return lambda **options: visit(url, login=ADA, **options)


@pytest.fixture(scope="package")
def regulars():
    """By name. A new window costs several times what a reload does, so most tests share these."""
    return {}


@pytest.fixture
def regular(browser, regulars, url):
    """`regular(name, login)` is a visitor who starts with no cookie and nothing stored."""
    here = []

    def come(name, login=ADA):
        if name in regulars:
            regulars[name].page.goto(str(url))
            expect(regulars[name].box).to_be_visible()
        else:
            regulars[name] = Visitor(browser, url, login=login)
        here.append(name)
        return regulars[name]

    yield come
    for name in here:
        visitor = regulars.pop(name)
        assert visitor.errors == []
        visitor.forget(url)
        regulars[name] = visitor


@pytest.fixture
def visitor(regular):
    return regular("ada")


@pytest.fixture
def stranger(regular):
    return regular("bob")


@pytest.fixture
def operator(host, regular):
    return regular("root", ROOT_LOGIN)


@pytest.fixture(scope="package")
def playwright():
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="package")
def browser(playwright):
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        pytest.skip("there is no Chromium on the PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    devices = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    devices.append(f"--use-file-for-fake-audio-capture={ORACLE / 'inputs' / 'question.wav'}")
    return playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", *quiet, *devices])


@pytest.fixture
def visit(browser):
    """`visit(url)` is a new visitor, with cookies of their own. A script error on their page fails the test."""
    visitors = []

    def arrive(url, **options):
        visitors.append(Visitor(browser, url, **options))
        return visitors[-1]

    yield arrive
    for visitor in visitors:
        visitor.context.close()
    assert [error for visitor in visitors for error in visitor.errors] == []


@pytest.fixture(scope="package")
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

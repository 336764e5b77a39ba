"""The page, in a real Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect
from safetensors.torch import load_file, save_file

from support.requests import CAT, SMOLVLM, eventually, noise
from support.servers import app, client_of, metric
from support.visitors import Visitor


@pytest.mark.real_weights
def test_a_photograph_of_a_cat_streams_a_reply_that_says_cat(browser):
    with app("--model", SMOLVLM, "--max-new-tokens", 160) as server:
        visitor = Visitor(browser, server.url())
        visitor.send("Describe this image.", CAT)
        expect(visitor.replies).to_contain_text(re.compile(r"\w+ \w+"))
        early = visitor.replies.inner_text()
        expect(visitor.footnotes).to_have_count(1)
        assert "token" not in early, "the reply came all at once"
        assert re.search(r"\bcat\b", visitor.replies.inner_text())
        assert "prompt tokens cached" in visitor.ask("What colour are its eyes?")
        assert visitor.hosts == {"127.0.0.1"}


@pytest.fixture(scope="module")
def endless(tiny, tmp_path_factory):
    """A model that never ends its reply, since it can write only printable ASCII."""
    folder = shutil.copytree(tiny("qwen2_vl"), tmp_path_factory.mktemp("endless") / "model")
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][94:] = 0
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def url(endless):
    with app("--model", endless, "--root-path", "/sub/path") as server:
        yield server.url()


@pytest.fixture
def picture(tmp_path):
    noise(560, 560).save(tmp_path / "picture.tiff")
    return tmp_path / "picture.tiff"


def test_the_slider_sets_the_image_tokens(browser, url, picture):
    visitor = Visitor(browser, url + "/")
    visitor.set("Longest reply", 4)
    visitor.set("Most tokens", 25)
    expect(visitor.page.locator("#side")).to_contain_text("19,600 pixels")
    assert "25 image tokens" in visitor.ask("What is it?", picture)
    shown = visitor.page.locator("#conversation img")
    expect(shown).to_have_js_property("naturalWidth", 560)
    visitor.set("Most tokens", 100)
    assert "100 image tokens" in visitor.ask("And now?")

    stranger = Visitor(browser, url + "/")
    assert stranger.replies.count() == 0
    assert stranger.page.request.get(shown.evaluate("image => image.src")).status == 403


@pytest.mark.parametrize("leave", ["stop", "close"])
def test_stopping_or_leaving_ends_the_generation(browser, url, leave):
    cancelled = 'vergence_replies_total{reason="cancelled"}'
    with client_of(url) as client:
        before = metric(client, cancelled) if cancelled in client.get("/metrics").text else 0
        visitor = Visitor(browser, url + "/")
        visitor.set("Longest reply", 4000)
        visitor.send("Go on for ever.")
        expect(visitor.stop).to_be_visible()
        if leave == "stop":
            visitor.stop.click()
            expect(visitor.footnotes).to_contain_text("Stopped")
        else:
            visitor.page.close()
        eventually(lambda: metric(client, 'vergence_kv_blocks{state="used"}') == 0)
        assert metric(client, cancelled) == before + 1


def test_a_file_that_is_no_image_is_refused_and_the_message_is_kept(browser, url, tmp_path):
    (tmp_path / "notes.png").write_text("not a picture")
    visitor = Visitor(browser, url + "/")
    visitor.send("Keep these words.", tmp_path / "notes.png")
    expect(visitor.page.get_by_text("notes.png is not an image")).to_be_visible()
    expect(visitor.box).to_have_value("Keep these words.")


def test_markup_stays_text(browser, url):
    words = "<img src=x onerror=alert(1)> <think>a</think> ![b](/c.png) *d*"
    visitor = Visitor(browser, url + "/")
    visitor.set("Longest reply", 2)
    visitor.ask(words)
    expect(visitor.page.locator("#conversation .words")).to_have_text(words)
    assert visitor.page.locator("#conversation img").count() == 0


def test_old_turns_give_way_when_the_context_is_full(browser, url):
    visitor = Visitor(browser, url + "/")
    visitor.set("Longest reply", 2)
    assert "oldest" not in visitor.ask("a" * 2500)
    assert "The oldest turn no longer fits" in visitor.ask("b" * 2500)


def test_retry_and_undo_keep_a_picture_with_its_turn(browser, url, picture):
    visitor = Visitor(browser, url + "/")
    visitor.set("Longest reply", 3)
    visitor.ask("What is it?", picture)
    visitor.page.get_by_role("button", name="Retry").click()
    expect(visitor.footnotes).to_contain_text("prompt tokens cached")
    expect(visitor.stop).to_have_count(0)
    visitor.page.get_by_role("button", name="Undo").click()
    expect(visitor.box).to_have_value("What is it?")
    expect(visitor.footnotes).to_have_count(0)
    assert "256 image tokens" in visitor.ask("What is it, really?")
    assert visitor.page.locator("#conversation img").count() == 1


def test_the_page_works_behind_its_login(browser, endless, picture):
    with app("--model", endless, "--auth", "ada:open sesame", "--max-new-tokens", 3) as server:
        visitor = Visitor(browser, server.url(), http_credentials={"username": "ada", "password": "open sesame"})
        assert "image tokens" in visitor.ask("What is it?", picture)

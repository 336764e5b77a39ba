"""The Compare tab, in a real Chromium."""

import json
import re
import threading

import pytest
from playwright.sync_api import expect

from support.requests import eventually, noise
from support.scripted import Referee
from support.servers import showing
from support.tiny import edit_json
from vergence.comparison.reference_process import REFERENCE

pytestmark = pytest.mark.slow


@pytest.fixture
def referee(host, monkeypatch):
    monkeypatch.setattr(host.engine, "compare", (referee := Referee()).compare)
    yield referee
    referee.may_end.release(9)


def open_saved(visitor, *paths):
    visitor.tab("Compare")
    visitor.page.locator("#saved input[type=file]").set_input_files(paths)
    return visitor.page.locator(".comparison").first


def compare(visitor, question):
    visitor.tab("Compare")
    visitor.page.get_by_role("textbox", name="Question").fill(question)
    visitor.button("Compare").click()
    return visitor.page.locator("#verdict")


def test_a_turn_is_compared_saved_and_reopened(visit, tiny, tiny_copy, tmp_path, monkeypatch):
    may_finish, run = threading.Event(), REFERENCE.run  # or it could end before the page has shown its progress
    monkeypatch.setattr(REFERENCE, "run", lambda *job: (run(*job), may_finish.wait(60))[0])
    other = tiny_copy("qwen2_vl")
    processor = json.loads((other / "processor_config.json").read_text())["image_processor"]
    edit_json(other / "processor_config.json", image_processor=processor | {"image_mean": [0.5] * 3})
    noise(150, 90).save(tmp_path / "picture.png")

    with showing(tiny("qwen2_vl"), {"max_new_tokens": 6}, reference=str(other)) as (_, client):
        visitor = visit(client.base_url)
        page, card = visitor.page, visitor.page.locator(".comparison").first
        visitor.ask("What is <b>this</b>?", tmp_path / "picture.png")
        visitor.button("Compare with transformers").click()
        expect(card.locator(".busy")).to_contain_text("reference")
        expect(card.locator(".reply-0 .token")).to_have_count(6)
        page.reload()
        may_finish.set()
        expect(card).to_contain_text("Mismatch at pixels", timeout=180_000)
        expect(card.locator(".fed img").last).to_have_js_property("naturalWidth", 140)
        expect(card.locator(".stage-plot circle")).to_have_count(9)
        card.locator(".reply-1 .token").nth(3).click()
        page.keyboard.press("ArrowLeft")
        expect(card.locator(".candidates")).to_contain_text("Token 3:", use_inner_text=True)
        saved, verdict = visitor.download("Save this comparison"), card.locator(".banner").inner_text()

        newer = saved.replace('"version": 1', '"version": 7')
        for content, words in ((newer, "Update Vergence"), (saved[:500], "saved.json is damaged"), (saved, verdict)):
            (tmp_path / "saved.json").write_text(content)
            expect(open_saved(visitor, tmp_path / "saved.json")).to_contain_text(words)
        expect(card.locator("h3")).to_have_text("What is <b>this</b>?")
        expect(card.locator("header img")).to_have_js_property("naturalWidth", 150)
        expect(card.locator(".stage-plot circle")).to_have_count(9)
        expect(card.locator(".reply-0 .token")).to_have_count(6)


def test_a_second_comparison_queues_and_each_shows_its_own_question(visitor, tap, referee, tmp_path):
    for number, width in ((1, 56), (2, 84)):
        noise(width, 56).save(tmp_path / f"{number}.png")
        visitor.ask(f"Turn {number}", tmp_path / f"{number}.png")
    for turn in (0, 1):
        visitor.tab("Chat")
        visitor.button("Compare with transformers").nth(turn).click()
        expect(visitor.page.get_by_role("textbox", name="Question")).to_have_value(f"Turn {turn + 1}")
        expect(visitor.page.locator("#verdict")).to_contain_text("Loading the reference")
    referee.may_end.release(2)
    expect(visitor.page.locator("#verdict")).to_contain_text("The verdict on Turn 2")
    for card, number, width in zip(visitor.page.locator(".comparison").all(), (2, 1), (84, 56), strict=True):
        expect(card.locator("h3")).to_have_text(f"Turn {number}")
        expect(card.locator(".banner")).to_contain_text(f"The verdict on Turn {number}")
        expect(card.locator("header img").last).to_have_js_property("naturalWidth", width)


def test_stop_drops_a_comparison_that_waits_behind_another_visitors(visitor, stranger, referee):
    first, second = visitor, stranger
    first.tab("Compare")
    first.button("Example").click()
    expect(first.page.locator("#verdict")).to_contain_text("Loading the reference")
    verdict = compare(second, "Never mind.")
    second.button("Stop").click()
    expect(verdict).to_contain_text(re.compile("stopped", re.IGNORECASE))
    assert "Describe" not in verdict.inner_text()
    first.button("Stop").click()
    expect(first.page.locator("#verdict")).to_contain_text("Stopped")
    compare(second, "After all.")
    eventually(lambda: len(referee.questions) > 1)
    assert referee.questions == ["Describe this image.", "After all."]


def test_pictures_are_cleared_with_a_word_for_a_text_model(visitor, host, tiny, picture, monkeypatch):
    visitor.tab("Compare")
    (tab := visitor.page.get_by_role("tabpanel")).locator("input[type=file]").first.set_input_files(picture)
    expect(tab).to_contain_text("picture")
    assert host.reload(model=str(tiny("gpt2"))).ended.wait(60)
    expect(tab).to_contain_text("does not take picture.tiff")
    monkeypatch.setattr(host.engine, "compare", (referee := Referee()).compare)
    referee.may_end.release()
    expect(compare(visitor, "Words.")).to_contain_text("The verdict on Words.")
    expect(tab.locator("img")).to_have_count(0)


def test_saved_comparisons_have_telling_names_and_each_figure_a_label(visitor, referee, tmp_path):
    referee.may_end.release()
    expect(compare(visitor, "What is this?")).to_contain_text("The verdict on")
    expect(visitor.page.get_by_role("tabpanel")).to_contain_text("the two best of the last column are 0.53 apart")
    saved = visitor.download("Save this comparison")
    assert visitor.downloaded_name.startswith("comparison-gpt2-float32-What-is-this-")
    for name in ("one.json", "two.json"):
        (tmp_path / name).write_text(saved)
    card = open_saved(visitor, tmp_path / "one.json", tmp_path / "two.json")
    expect(card.locator(".reply h4")).to_have_text(["First file, one.json", "Second file, two.json"])

"""The Chat tab in a real Chromium."""

import base64
import json
import re
import threading
import time

import pytest
from playwright.sync_api import expect

from support.requests import assert_no_block_lost, eventually, noise, saved
from support.servers import metric, proxying
from support.visitors import ADA, PHONE, PREFIX

pytestmark = pytest.mark.slow


def test_the_sliders_set_the_tokens_that_the_preview_and_the_engine_report(visitor, tap, picture, tmp_path):
    tap.script = None
    visitor.set("Longest reply", 2)
    visitor.attach(picture)
    expect(visitor.preview).to_contain_text("324 tokens · 560 × 560 → 504 × 504")
    expect(visitor.preview).to_contain_text(re.compile(r"Needs up to \d+ MiB of 4.00 GiB"))
    visitor.set("Most tokens", 25)
    expect(visitor.preview).to_contain_text("25 tokens · 560 × 560 → 140 × 140")
    expect(visitor.page.locator("#side")).to_contain_text("19,600 pixels")
    expect(visitor.preview.get_by_alt_text("What the model gets")).to_have_js_property("naturalWidth", 208 // 4)
    assert " 25 image tokens" in visitor.ask("What is it?")
    expect(visitor.page.locator("#conversation img")).to_have_js_property("naturalWidth", 560)

    noise(56, 56).save(tmp_path / "small.png")
    visitor.attach(tmp_path / "small.png")
    expect(visitor.preview).to_contain_text("4 tokens · 56 × 56 → 56 × 56")
    visitor.set("Most tokens", 9999)
    visitor.set("Fewest tokens", 100)
    expect(visitor.preview).to_contain_text("100 tokens · 56 × 56 → 280 × 280")
    expect(visitor.page.locator("#side")).to_contain_text(re.compile("392,000 pixels.*the server's limit"))
    expect(visitor.preview).to_contain_text("500 of them for its files")
    assert " 500 image tokens" in visitor.ask("And now?")


def test_pictures_come_by_paste_drop_and_webcam(visitor, tap):
    hand_over = """(box, [how, content]) => {
        const data = new DataTransfer(), bytes = Uint8Array.from(atob(content), (c) => c.charCodeAt(0));
        data.items.add(new File([bytes], `${how}.png`, {type: "image/png"}));
        const rest = {bubbles: true, cancelable: true};
        box.dispatchEvent(how === "paste" ? new ClipboardEvent(how, {clipboardData: data, ...rest})
                                          : new DragEvent(how, {dataTransfer: data, ...rest}));
    }"""
    for count, how in enumerate(("paste", "drop"), 1):
        visitor.box.evaluate(hand_over, [how, base64.b64encode(saved(noise(56, 56, count))).decode()])
        expect(visitor.thumbnails).to_have_count(count)
    visitor.button("Webcam").click()
    expect(visitor.page.locator("#message video")).to_have_js_property("readyState", 4)
    visitor.button("Take the photo").click()
    expect(visitor.thumbnails).to_have_count(3)
    expect(visitor.preview.locator(".files button")).to_have_count(3)
    visitor.ask("What are they?")
    assert len({span.item.key for span in tap.prompts[-1].spans}) == 3


def test_nothing_crosses_between_two_browsers(visitor, stranger, tap, picture):
    ada, bob = visitor, stranger
    ada.set("System prompt", "Be brief.")
    ada.set("Longest reply", 3)
    ada.set("Temperature", 0.5)
    ada.set("Most tokens", 25)
    ada.ask("My secret.", picture)
    assert "Be brief." in tap.last_text
    assert (tap.samplings[-1].temperature, tap.samplings[-1].max_tokens) == (0.5, 3)

    expect(bob.preview).to_contain_text("Add a picture")
    address = ada.page.locator("#conversation img").evaluate("image => image.src")
    assert [one.status_of(address) for one in (ada, bob)] == [200, 404]
    bob.button("Conversations").click()
    expect(bob.page.locator("chat-list")).to_contain_text("None yet.")
    bob.page.keyboard.press("Escape")
    assert " 324 image tokens" in bob.ask("Hello.", picture)
    assert "secret" not in tap.last_text and "brief" not in tap.last_text
    assert (tap.samplings[-1].temperature, tap.samplings[-1].max_tokens) == (0, 1024)
    assert [one.page.locator(".words").all_inner_texts() for one in (ada, bob)] == [["My secret."], ["Hello."]]


def test_edit_retry_and_undo_keep_a_picture_with_its_turn(visitor, tap, picture):
    def given():
        return re.findall(r"Q\d|A\d", tap.last_text), len(tap.prompts[-1].spans)

    def shown():
        talk = visitor.page.get_by_role("log")
        return re.findall(r"Q\d|A\d", talk.inner_text())[:-1], talk.locator("img").count()

    tap.script = ["A1"]
    visitor.ask("Q1", picture)
    tap.script = ["A2"]
    visitor.button("Retry").click()
    visitor.wait_for("A2")
    assert given() == shown() == (["Q1"], 1)

    visitor.button("Undo").click()
    expect(visitor.box).to_have_value("Q1")
    expect(visitor.footnotes).to_have_count(0)
    visitor.ask("Q2")
    visitor.ask("Q3")
    assert given() == shown() == (["Q2", "A2", "Q3"], 1)

    tap.script = ["A3"]
    visitor.button("Edit").first.click()
    expect(visitor.box).to_have_value("Q2")
    visitor.send("Q4")
    visitor.wait_for("A3")
    assert given() == shown() == (["Q4"], 1)


MARKUP = """<think>hm</think> <box>(1,2),(3,4)</box> <img src="/leak1" onerror="document.title='run'">
<script>document.title='run'</script> <style>@import "/leak2"</style> ![b](/leak3.png) ![c][d]

[d]: /leak4.png

| a | b |
| - | - |
| `<i>` | $x^2 < 1$ |

```html
<img src="/leak5"> costs $5 or $6
```

$$\\frac{1}{2}$$"""


def test_markup_is_shown_as_text_and_kept_raw(visitor, tap):
    words, tap.script = "<img src=/leak0 onerror=alert(1)> ![b](/leak.png) *d* $e$", list(MARKUP)
    visitor.context.grant_permissions(["clipboard-read"])
    visitor.ask(words)
    expect(visitor.page.locator("#conversation .words")).to_have_text(words)
    for line in MARKUP.splitlines()[:2]:
        expect(visitor.replies).to_contain_text(line.partition(" ![")[0])
    expect(visitor.replies.locator("td code")).to_have_text("<i>")
    expect(visitor.replies.locator("pre")).to_contain_text('<img src="/leak5"> costs $5 or $6')
    expect(visitor.replies.locator(".katex")).to_have_count(2)
    assert visitor.page.locator("#conversation img").count() == 0
    assert visitor.page.title() == "Vergence"
    assert not [url for url in visitor.requests if "leak" in url]

    visitor.button("Copy").click()
    assert visitor.page.evaluate("navigator.clipboard.readText()") == MARKUP
    tap.script = ["Yes"]
    visitor.ask("Go on.")
    assert MARKUP in tap.last_text and words in tap.last_text


def test_upload_streaming_and_download_work_behind_a_proxy(visit, client, tap, picture):
    with proxying(client.base_url, PREFIX) as (url, missed):
        visitor, tap.script = visit(url, http_credentials=ADA), ["Noise.", may_end := threading.Event()]
        visitor.send("What is it?", picture)
        expect(visitor.replies).to_contain_text("Noise.")
        expect(visitor.stop).to_be_visible()
        may_end.set()
        visitor.wait_for("Noise.")
        expect(visitor.page.locator("#conversation img")).to_have_js_property("naturalWidth", 560)
        assert "What is it?\n\n## Model\n\nNoise." in visitor.download("Export Markdown")
        exported = json.loads(visitor.download("Export JSON"))
        assert [one for one in visitor.requests if one.startswith("http") and not one.startswith(url)] == []
        assert set(missed) <= {"/favicon.ico"}  # which a browser tries by itself
        visitor.context.close()

    tap.script = None
    again = exported | {"messages": exported["messages"][:1], "max_tokens": 1}
    assert client.post("/v1/chat/completions", json=again).status_code == 200
    assert tap.prompts[0].token_ids == tap.prompts[1].token_ids
    assert tap.prompts[0].spans[0].item.key == tap.prompts[1].spans[0].item.key


def test_a_phone_needs_no_sideways_scrolling(arrive, tap, picture):
    tap.script = ["x" * 200, "\n\n", "|a-long-cell" * 12, "|\n", "|-" * 12, "|"]
    visitor = arrive(**PHONE)
    visitor.ask("y" * 200, picture)
    for part in (".words", "table", ".footnote"):
        box = visitor.page.locator(f"#conversation {part}").bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= 390
    for tab in ("Chat", "Batch", "Compare", "Checkpoints"):
        visitor.tab(tab)
        assert visitor.page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_keyboard_reaches_the_sliders_the_magnifier_and_a_replys_buttons(visitor, tap, picture):
    visitor.ask("What is it?", picture)
    expect(visitor.preview.locator(".overview")).to_be_visible()
    visitor.box.focus()
    visitor.tab_to("#preview .overview")
    magnifier = visitor.preview.locator("svg rect")
    for _ in range(2):  # the focus outlasts the redrawing
        before = magnifier.get_attribute("x")
        visitor.page.keyboard.press("ArrowLeft" if int(before) > 100 else "ArrowRight")
        expect(magnifier).not_to_have_attribute("x", before)
    visitor.tab_to("[name=most_tokens] [type=range]", "Shift+Tab")
    visitor.page.keyboard.press("Home")
    expect(visitor.preview).to_contain_text("560 × 560 → 28 × 28")
    visitor.tab_to("[name=undo]", "Shift+Tab")
    visitor.page.keyboard.press("Enter")
    expect(visitor.box).to_have_value("What is it?")


def test_a_fast_reply_into_a_long_chat_is_drawn_in_merged_updates(visitor, tap, tmp_path):
    turn = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Some **words**. " * 4}]
    (tmp_path / "long.json").write_text(json.dumps({"messages": turn * 30}))
    visitor.import_json(tmp_path / "long.json")
    expect(visitor.replies).to_have_count(30)
    tap.script, before = [f"w{count} " for count in range(1000)], len(visitor.requests)
    visitor.send("Count.")
    visitor.wait_for("w999")
    assert re.findall(r"w\d+ ?", visitor.replies.last.inner_text())[:-1] == tap.script[:-1]
    assert 2 < len(visitor.requests) - before < 1000 / 15

    tap.script = ["more "] * 10**6
    visitor.button("Retry").click()
    expect(visitor.replies.last).to_contain_text("more more")
    visitor.stop.click()
    expect(visitor.footnotes.last).to_contain_text("Stopped")


def test_visitors_stream_in_one_batch_until_they_stop_or_leave(visitor, stranger, host, client, monkeypatch):
    engine, cancelled = host.engine, 'vergence_replies_total{reason="cancelled"}'
    executor, launch = engine._loop.executor, engine._loop.executor.launch
    monkeypatch.setattr(executor, "launch", lambda step: time.sleep(0.1) or launch(step))  # spares the cores
    before = metric(client, cancelled) if cancelled in client.get("/metrics").text else 0
    stopping, leaving = visitors = [visitor, stranger]
    for number, visitor in enumerate(visitors):
        visitor.send(f"Go on for ever, {number}.")
    eventually(lambda: engine.stats().running == 2)
    for visitor in visitors:
        expect(visitor.talk.locator(".waiting")).to_have_count(0)
        expect(visitor.replies).not_to_have_text(visitor.replies.inner_text(), use_inner_text=True)
    stopping.stop.click()
    expect(stopping.footnotes).to_contain_text("Stopped")
    assert engine.stats().running == 1

    leaving.page.goto("about:blank")
    monkeypatch.setattr("vergence_demo.page.chat.answering.Answering.patience", 0.5)
    assert_no_block_lost(engine)
    assert metric(client, cancelled) == before + 2
    leaving.page.go_back()
    expect(leaving.footnotes).to_contain_text("Cut off, because the page was closed")


def test_stop_ends_a_wait_for_host_memory_and_returns_the_message(visitor, host, tap, picture):
    memory = host.engine.host_memory
    visitor.attach(picture)
    expect(visitor.preview).to_contain_text("Needs up to")
    with memory.lease() as others:
        others.charge(memory.size)
        visitor.send("Waiting.")
        eventually(lambda: memory.waiting)
        visitor.stop.click()
        expect(visitor.box).to_have_value("Waiting.")
        expect(visitor.thumbnails).to_have_count(1)
        visitor.page.locator("#message input[type=file]").set_input_files(picture)
        eventually(lambda: memory.waiting)
        visitor.page.goto("about:blank")  # with an upload and a preview waiting
        eventually(lambda: not memory.waiting)
    assert not tap.prompts


def test_sending_scrolls_to_the_new_turn(visitor, tap):
    tap.script = ["A line.\n\n" * 60]
    visitor.ask("First.")
    visitor.talk.hover()
    visitor.page.mouse.wheel(0, -10_000)
    expect(visitor.said()).to_be_in_viewport()
    tap.script = [threading.Event()]
    visitor.send("Second.")
    expect(visitor.said().nth(1)).to_be_in_viewport()


def test_files_show_their_names_and_a_thumbnail_in_any_format(visitor, tmp_path):
    paths = [tmp_path / f"holiday-in-the-mountains-with-everyone-{name}" for name in ("001.tiff", "002.heic")]
    for seed, path in enumerate(paths):
        noise(64, 48, seed).save(path)
    visitor.attach(*paths)
    for index, ending in enumerate(("001.tiff", "002.heic")):
        expect(visitor.thumbnails.nth(index).locator("img")).to_have_js_property("naturalWidth", 64)
        for chip in (visitor.thumbnails.nth(index), visitor.preview.locator(".files button").nth(index)):
            expect(chip.get_by_text(ending)).to_be_in_viewport(ratio=1)


def test_the_dtypes_are_in_sight_and_the_slider_stays_in_place(visitor, picture):
    expect(visitor.page.locator("#toggle-vision_dtype")).to_be_in_viewport(ratio=1)
    before = visitor.field("Most tokens").bounding_box()
    visitor.attach(picture)
    expect(visitor.preview.locator(".overview")).to_be_visible()
    assert visitor.field("Most tokens").bounding_box() == before
    expect(visitor.page.locator("#toggle-dtype")).to_be_in_viewport(ratio=1)


def test_the_focus_shows_and_outlasts_a_retry_and_labels_are_plain(visitor, tap, picture):
    visitor.ask("What is <b>it</b>?")
    labels = visitor.page.locator("[aria-label]").evaluate_all("all => all.map((one) => one.ariaLabel)")
    assert not [label for label in labels if "<div" in label]
    tap.script = ["Again."]
    visitor.button("Retry").press("Enter")
    visitor.wait_for("Again.")
    expect(visitor.button("Retry")).to_be_focused()
    visitor.attach(picture)
    for selector in ("[aria-label^='Remove file']", "#side [type=range]"):
        visitor.tab_to(selector)
        for name, value in (("outline-style", "solid"), ("opacity", "1")):
            expect(visitor.page.locator(":focus")).to_have_css(name, value)

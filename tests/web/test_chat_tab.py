"""The Chat tab in a real Chromium, on a server under a sub-path."""

import base64
import json
import re
import time

import pytest
from playwright.sync_api import expect

from support.recordings import film, numbered
from support.requests import assert_no_block_lost, eventually, noise, saved
from support.scripted import Tap
from support.servers import metric, proxying, showing

PREFIX = "/sub/path"


@pytest.fixture(scope="module")
def server(endless):
    with showing(endless, {"max_pixels": 500 * 28 * 28}, root_path=PREFIX) as running:
        yield running


@pytest.fixture
def engine(server):
    return server[0].engine


@pytest.fixture
def client(server):
    return server[1]


@pytest.fixture
def tap(engine, monkeypatch):
    monkeypatch.setattr(engine, "submit", (tap := Tap(engine)).submit)
    return tap


@pytest.fixture
def arrive(visit, client):
    def visitor(longest_reply=3, **options):
        (one := visit(client.base_url.join(f"{PREFIX}/"), **options)).set("Longest reply", longest_reply)
        return one

    return visitor


def test_the_sliders_set_the_tokens_that_the_preview_and_the_engine_report(arrive, picture, tmp_path):
    visitor = arrive()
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
    expect(visitor.page.locator("#side")).to_contain_text("392,000 pixels")  # the server's limit
    expect(visitor.preview).to_contain_text("All files together take 500 of")
    assert " 500 image tokens" in visitor.ask("And now?")


def test_a_video_is_previewed_and_shown_to_the_model(arrive, tmp_path):
    (tmp_path / "film.mp4").write_bytes(film(numbered(12), "mp4", "libx264", rate=3))
    visitor = arrive()
    visitor.attach(tmp_path / "film.mp4")
    expect(visitor.preview.locator(".frames img").first).to_be_visible()
    tokens = visitor.preview.locator(".tokens").inner_text().split()[0]
    assert f" {tokens} image tokens" in visitor.ask("What happens?")
    expect(visitor.page.locator("#conversation video")).to_have_js_property("duration", 4)


def test_pictures_come_by_paste_drop_and_webcam(arrive, tap):
    visitor = arrive()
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
    booth = visitor.page.locator("#webcam")
    booth.get_by_text("Click to Access Webcam").click()
    expect(booth.locator("video")).to_have_js_property("readyState", 4)
    booth.get_by_label("capture photo").click()
    expect(visitor.thumbnails).to_have_count(3)
    expect(visitor.preview.locator(".files button")).to_have_count(3)
    visitor.ask("What are they?")
    assert len({span.item.key for span in tap.prompts[-1].spans}) == 3


def test_nothing_crosses_between_two_browsers(arrive, tap, picture):
    ada, bob = arrive(), arrive(longest_reply=2)
    ada.page.get_by_label("System prompt").fill("Be brief.")
    ada.set("Temperature", 0.5)
    ada.set("Most tokens", 25)
    ada.ask("My secret.", picture)
    assert "Be brief." in tap.last_text
    assert (tap.samplings[-1].temperature, tap.samplings[-1].max_tokens) == (0.5, 3)

    expect(bob.preview).to_contain_text("Add a picture")
    address = ada.page.locator("#conversation img").evaluate("image => image.src")
    assert [one.page.request.get(address).status for one in (ada, bob)] == [200, 403]
    assert " 324 image tokens" in bob.ask("Hello.", picture)
    assert "secret" not in tap.last_text and "brief" not in tap.last_text
    assert (tap.samplings[-1].temperature, tap.samplings[-1].max_tokens) == (0, 2)
    assert [one.page.locator(".words").all_inner_texts() for one in (ada, bob)] == [["My secret."], ["Hello."]]


def test_edit_retry_and_undo_keep_a_picture_with_its_turn(arrive, tap, picture):
    def given():
        return re.findall(r"Q\d|A\d", tap.last_text), len(tap.prompts[-1].spans)

    def shown():
        talk = visitor.page.locator("#conversation")
        return re.findall(r"Q\d|A\d", talk.inner_text())[:-1], talk.locator("img").count()

    visitor, tap.script = arrive(), ["A1"]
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

    visitor.button("Clear", within="#conversation").click()
    expect(visitor.preview).to_contain_text("Add a picture")
    visitor.ask("Q5")
    assert given() == shown() == (["Q5"], 0)


def test_a_fast_reply_into_a_long_chat_is_drawn_in_merged_updates(arrive, tap, monkeypatch):
    from vergence_demo.page import chat
    from vergence_demo.page.conversation import Conversation, Exchange

    earlier = [Exchange(f"Question {turn}", [], "Some **words**. " * 4, "Done") for turn in range(30)]
    drawn, draw = [], chat.bubbles
    monkeypatch.setattr(Conversation, "kept", lambda talk: talk.exchanges or earlier)
    monkeypatch.setattr(chat, "bubbles", lambda talk: drawn.append(talk) or draw(talk))
    visitor, tap.script = arrive(), [f"w{count} " for count in range(1000)]
    visitor.send("Count.")
    visitor.wait_for("w999")
    assert visitor.replies.count() == 31
    assert re.findall(r"w\d+ ?", visitor.replies.last.inner_text())[:-1] == tap.script[:-1]
    assert 2 < len(drawn) < 1000 / 20

    monkeypatch.setattr(Conversation, "kept", lambda talk: earlier)
    tap.script = ["more "] * 10**6
    visitor.send("Again.")
    expect(visitor.replies.last).to_contain_text("more more")
    visitor.stop.click()
    expect(visitor.footnotes.last).to_contain_text("Stopped")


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


def test_markup_is_shown_as_text_and_kept_raw(arrive, tap):
    words, tap.script = "<img src=/leak0 onerror=alert(1)> ![b](/leak.png) *d* $e$", list(MARKUP)
    visitor = arrive(permissions=["clipboard-read"])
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
        visitor, tap.script = visit(url), ["Noise."]
        tap.may_end.clear()
        visitor.send("What is it?", picture)
        expect(visitor.replies).to_have_text("Noise.")
        tap.may_end.set()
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


def test_four_visitors_stream_in_one_batch_until_they_stop_or_leave(arrive, engine, client, monkeypatch):
    batches, launch = [], engine.loop.executor.launch

    def slow_launch(step):  # or four pages that redraw at full speed starve a small machine
        batches.append(len(step.runs))
        time.sleep(0.4)
        launch(step)

    monkeypatch.setattr(engine.loop.executor, "launch", slow_launch)
    cancelled = 'vergence_replies_total{reason="cancelled"}'
    before = metric(client, cancelled) if cancelled in client.get("/metrics").text else 0
    visitors = [arrive(longest_reply=4000) for _ in range(4)]
    for number, visitor in enumerate(visitors):
        visitor.send(f"Go on for ever, {number}.")
    eventually(lambda: 4 in batches)
    for visitor in visitors:
        expect(visitor.stop).to_be_visible()
        expect(visitor.page.locator("#conversation .waiting")).to_have_count(0)
        expect(visitor.replies).not_to_have_text(visitor.replies.inner_text(), use_inner_text=True)
    for left, visitor in zip((3, 2), visitors[:2], strict=True):
        visitor.stop.click()
        expect(visitor.footnotes).to_contain_text("Stopped")
        assert engine.loop.open_requests == left
    for visitor in visitors[2:]:
        visitor.page.close()
    assert_no_block_lost(engine)
    assert metric(client, cancelled) == before + 4


def test_a_file_that_is_no_image_is_refused_and_the_message_is_kept(arrive, tmp_path):
    (tmp_path / "notes.png").write_text("not a picture")
    visitor = arrive()
    visitor.send("Keep these words.", tmp_path / "notes.png")
    expect(visitor.toasts).to_contain_text("notes.png is not an image")
    expect(visitor.preview).to_contain_text("notes.png is not an image")
    expect(visitor.box).to_have_value("Keep these words.")


def test_old_turns_give_way_when_the_context_is_full(arrive):
    visitor = arrive()
    assert "oldest" not in visitor.ask("a" * 2500)
    assert "The oldest turn no longer fits" in visitor.ask("b" * 2500)


def test_a_phone_needs_no_sideways_scrolling(arrive, tap, picture):
    tap.script = ["x" * 200, "\n\n", "|a-long-cell" * 12, "|\n", "|-" * 12, "|"]
    visitor = arrive(viewport={"width": 390, "height": 844})
    visitor.ask("y" * 200, picture)
    for part in (".words", "table", ".footnote"):
        box = visitor.page.locator(f"#conversation {part}").bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= 390
    for tab in ("Chat", "Compare", "Checkpoints"):
        visitor.tab(tab)
        assert visitor.page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_keyboard_reaches_the_sliders_the_magnifier_and_a_replys_buttons(arrive, picture):
    visitor = arrive()
    visitor.ask("What is it?", picture)
    visitor.box.focus()
    visitor.tab_to("#preview .overview")
    magnifier = visitor.preview.locator("svg rect")
    for _ in range(2):  # the focus outlasts the redrawing
        before = magnifier.get_attribute("x")
        visitor.page.keyboard.press("ArrowLeft" if int(before) > 100 else "ArrowRight")
        expect(magnifier).not_to_have_attribute("x", before)
    visitor.tab_to("#side input[type=range]")
    visitor.page.keyboard.press("Home")
    expect(visitor.preview).to_contain_text("560 × 560 → 28 × 28")
    visitor.tab_to("[name=undo]", "Shift+Tab")
    visitor.page.keyboard.press("Enter")
    expect(visitor.box).to_have_value("What is it?")

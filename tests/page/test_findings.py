"""Schemas, confidence, thinking, boxes and documents in the Chat tab, in a real Chromium."""

import json
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from support.pdfs import greys, locked
from support.requests import noise
from support.scripted import doubt
from support.servers import script, tool_template

pytestmark = pytest.mark.slow

RECEIPT = '{"shop": "<b>Café</b>", "items": [{"name": "Tea", "price": "2.50"}, {"name": "Bun", "price": "1.10"}], "total": "3.60"}'  # noqa: E501


def test_a_reply_under_a_schema_is_a_table_with_its_doubtful_fields_shaded(
    visitor, host, client, monkeypatch, tmp_path
):
    page, box = visitor.page, visitor.page.get_by_role("textbox", name="JSON Schema")
    visitor.button("Schema").click()
    visitor.button("JSON Schema").click()
    box.fill('{"type": "array", "uniqueItems": true}')
    expect(page.locator("chat-tools .problem")).to_contain_text("uniqueItems")
    expect(visitor.button("Receipt")).to_be_hidden()
    visitor.send("Read it.")
    expect(visitor.notes).to_contain_text(re.compile("Not sent.*uniqueItems"))
    box.clear()
    visitor.button("Receipt").click()
    script(monkeypatch, host.engine, RECEIPT)
    doubt(monkeypatch, "1.10")
    visitor.ask("Read it.")

    page.reload()
    expect(visitor.replies.locator("td > span")).to_have_text(["<b>Café</b>", "Tea", "2.50", "Bun", "1.10", "3.60"])
    expect(shaded := visitor.replies.locator("td:has(> .doubtful)")).to_have_text("1.10 25%")
    expect(shaded).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    (tmp_path / "saved.json").write_text(exported := visitor.download("Export JSON"))
    body = json.loads(exported)
    assert list(body["response_format"]["json_schema"]["schema"]["properties"]) == ["shop", "items", "total"]
    assert client.post("/v1/chat/completions", json=body | {"messages": body["messages"][:1]}).status_code == 200

    visitor.import_json(tmp_path / "saved.json")
    visitor.wait_for("Imported")
    visitor.set("Longest reply", 9)
    assert "Raise “Longest reply”" in visitor.ask("Again.")
    expect(visitor.replies.last.locator("pre")).to_have_text('{"shop": ')


def test_a_table_of_fields_binds_a_random_model(visitor):
    visitor.button("Schema").click()
    visitor.name_fields(day="date", spare="number", paid="yes or no")
    visitor.button("Remove field 2").click()
    expect(visitor.page.get_by_role("combobox", name="Type of field 2")).to_have_value("yes or no")
    visitor.ask("When?")
    expect(visitor.replies.locator("tr")).to_have_text(
        [re.compile(r"^day\d{4}-\d\d-\d\d"), re.compile("^paid(true|false)")]
    )


def test_doubtful_words_show_on_request(visitor, tap):
    tap.script = ["🙂 **It", (" is", 0.99), (" <4", 0.2), "2", ("7", 0.5), "**"]
    visitor.ask("How many?")
    expect(visitor.replies.locator("mark").first).to_be_hidden()
    visitor.page.reload()
    visitor.button("Doubtful words").click()
    expect(visitor.replies.locator("mark:visible")).to_have_text(["<4", "7"])
    expect(visitor.replies.locator("mark").first).to_have_attribute("title", "Probability 20%")
    expect(visitor.replies.locator("strong")).to_be_hidden()
    visitor.button("Doubtful words").click()
    expect(visitor.replies.locator("strong:visible")).to_have_text("It is <427")


def test_thinking_is_folded_away_and_has_a_switch(visitor, host, monkeypatch, tmp_path_factory):
    expect(switch := visitor.page.locator("#talk").get_by_label("Think first")).to_be_hidden()
    assert host.reload(chat_template=str(tool_template(tmp_path_factory))).ended.wait(60)
    prompts = script(monkeypatch, host.engine, "Let me <i>see</i>.</think>\n\nFour.")
    switch.check()
    visitor.ask("Two and two?")
    expect(visitor.replies.locator(".written")).to_have_text("Four.")
    expect(thought := visitor.replies.get_by_text("Let me <i>see</i>.")).to_be_hidden()
    visitor.replies.get_by_text("Thinking").click()
    visitor.button("Doubtful words").click()  # which draws the reply again
    expect(visitor.replies.locator("mark:visible")).to_have_text(list("Four."))
    expect(thought).to_be_visible()
    switch.uncheck()
    visitor.ask("And three?")
    assert [prompt.rpartition("assistant\n")[2] for prompt in prompts] == ["<think>\n", "<think></think>"]


def test_a_box_is_drawn_on_a_rotated_and_resized_picture(visitor, host, picture, monkeypatch, tmp_path):
    upright = Image.new("RGB", (600, 1000), "white")
    upright.paste("black", (60, 500, 300, 900))
    (exif := Image.Exif())[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "phone.jpg", exif=exif)
    script(monkeypatch, host.engine, '[{"bbox_2d": [100, 500, 500, 900], "label": "<i>door</i>"}]')
    visitor.set("Most tokens", 25)
    visitor.ask("Where is the door?", picture, tmp_path / "phone.jpg")
    expect(shown := visitor.replies.get_by_alt_text("phone.jpg")).to_have_js_property("naturalHeight", 1000)
    expect(box := visitor.replies.locator(".box")).to_have_attribute("title", "<i>door</i> [60, 500, 300, 900]")
    whole, part = shown.bounding_box(), box.bounding_box()
    drawn = [part["x"] - whole["x"], part["y"] - whole["y"], part["width"], part["height"], whole["width"]]
    assert [side * 1000 / whole["height"] for side in drawn] == pytest.approx([60, 500, 240, 400, 600], abs=2)


def test_a_document_is_taken_and_previewed_page_by_page(visitor, stranger, tap, tmp_path):
    (tmp_path / "report.pdf").write_bytes(greys(10, 120, 240))
    (tmp_path / "locked.pdf").write_bytes(locked())
    noise(56, 56).save(tmp_path / "fax.tiff", save_all=True, append_images=[noise(112, 84)])
    page, pages = visitor.page, visitor.preview.locator(".pages button")
    visitor.attach(tmp_path / "locked.pdf")
    expect(visitor.thumbnails).to_contain_text(re.compile("locked.pdf .*password"))
    visitor.button("Remove file locked.pdf").click()
    visitor.attach(tmp_path / "report.pdf")
    expect(pages).to_have_text(["Page 124 tokens", "Page 224 tokens", "Page 324 tokens"])
    visitor.attach(tmp_path / "fax.tiff")
    expect(pages).to_have_count(2)
    pages.last.click()
    expect(visitor.preview).to_contain_text("12 tokens · 112 × 84 → 112 × 84")
    expect(pages.last.locator("img")).to_have_js_property("naturalWidth", 112)

    page.get_by_label("Pages of report.pdf").fill("3, 1")
    page.get_by_label("Pages of fax.tiff").fill("5")
    expect(visitor.preview).to_contain_text("fax.tiff has 2 pages, so there is no page 5")
    page.get_by_label("Pages of fax.tiff").fill("2")
    assert " 60 image tokens" in visitor.ask("Read them.")
    assert [(media.part, media.page) for media in tap.prompts[0].media] == [(0, 3), (0, 1), (1, 2)]
    (tmp_path / "saved.json").write_text(visitor.download("Export JSON"))
    stranger.import_json(tmp_path / "saved.json")
    expect(stranger.talk.locator(".paging")).to_have_text(["Pages 3, 1", "Pages 2"])
    stranger.button("Retry").click()
    stranger.wait_for("image tokens")
    first, second = ([span.item.key for span in prompt.spans] for prompt in tap.prompts)
    assert first == second

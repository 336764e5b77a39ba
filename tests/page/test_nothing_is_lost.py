"""Reloads, dropped connections, restarts, refusals and slips of the mouse, in a real Chromium."""

import json
import re
import threading

import pytest
from playwright.sync_api import expect

from support.requests import noise
from support.servers import hosting
from support.visitors import PHONE

pytestmark = pytest.mark.slow


def expect_draft(visitor, text, files):
    expect(visitor.box).to_have_value(text)
    expect(visitor.thumbnails).to_have_count(files)


def test_a_reload_brings_everything_back_and_the_reply_goes_on(visitor, tap, picture, tmp_path):
    visitor.set("System prompt", "Be brief.")
    visitor.set("Temperature", 0.5)
    visitor.ask("First.", picture)
    tap.script = ["**Half** ", may_go_on := threading.Event(), "and the rest."]
    visitor.send("Second.")
    expect(visitor.replies.last).to_contain_text("Half")
    noise(56, 56).save(tmp_path / "other.png")
    visitor.attach(tmp_path / "other.png")
    visitor.box.fill("A draft")

    visitor.page.reload()
    expect(visitor.said()).to_have_text(["First.", "Second."])
    expect(visitor.talk.locator("img")).to_have_js_property("naturalWidth", 560)
    expect_draft(visitor, "A draft", 1)
    expect(visitor.field("System prompt")).to_have_value("Be brief.")
    expect(visitor.field("Temperature")).to_have_value("0.5")
    may_go_on.set()
    visitor.wait_for("Half and the rest.")

    visitor.page.reload()
    expect(visitor.replies.last.locator("strong")).to_have_text("Half")
    visitor.ask("Third.")
    assert re.findall(r"Be brief|First|Second|the rest|Third", tap.last_text) == [
        "Be brief",
        "First",
        "Second",
        "the rest",
        "Third",
    ]
    assert len(tap.prompts[-1].media) == 2


def test_the_page_carries_on_after_going_offline(visitor, tap, picture):
    tap.script = ["Half ", may_go_on := threading.Event(), "and the rest."]
    visitor.send("First.")
    expect(visitor.replies).to_contain_text("Half")
    visitor.page.evaluate("window.unreloaded = true")
    visitor.context.set_offline(True)
    expect(visitor.status).to_contain_class("bad")
    may_go_on.set()
    visitor.box.fill("Written offline")
    visitor.page.locator("#message input[type=file]").set_input_files(picture)

    visitor.context.set_offline(False)
    visitor.wait_for("Half and the rest.")
    expect(visitor.status).to_contain_class("good")
    expect_draft(visitor, "Written offline", 1)
    assert visitor.page.evaluate("window.unreloaded")


def test_a_restart_leaves_the_words_and_names_the_missing_files(visit, host, tap, picture):
    with hosting(host) as first:
        visitor = visit(first.base_url)
        visitor.ask("First.", picture)
        tap.script = ["Half ", threading.Event()]
        visitor.send("Second.")
        expect(visitor.replies.last).to_contain_text("Half")
    expect(visitor.status).to_contain_class("bad")
    expect(visitor.status).to_contain_text("cannot be reached")

    with hosting(host, port=first.base_url.port):
        expect(visitor.status).to_contain_class("good")
        visitor.wait_for("Cut off")
        expect(visitor.replies.last).to_contain_text("Half")
        expect(visitor.questions.first).to_contain_text("picture.tiff is no longer on the server")
        tap.script = ["Yes."]
        assert "picture.tiff is no longer on the server, so the model was not shown it" in visitor.ask("Third.")
        assert "First." in tap.last_text
        visitor.attach(picture)  # which mends the first turn too
        expect(visitor.talk.locator("img")).to_have_js_property("naturalWidth", 560)
    visitor.send("Into the void.")
    expect(visitor.notes).to_contain_text("Not sent. The server cannot be reached.")
    expect_draft(visitor, "Into the void.", 1)


def test_a_refusal_stands_beside_its_cause_and_hides_nothing(visitor, tap, tmp_path):
    visitor.ask("First.")
    visitor.send("")
    expect(visitor.notes).to_contain_text("Not sent. Write a message")
    visitor.set("Seed", "abc")
    expect(visitor.page.locator("#side .problem")).to_contain_text("“Seed” must be a whole number")
    visitor.send("Second.")
    expect(visitor.notes).to_contain_text("Not sent. “Seed” must be")
    visitor.said().click(trial=True)  # nothing covers it
    expect_draft(visitor, "Second.", 0)
    visitor.button("Dismiss").dblclick()
    expect(visitor.said()).to_have_text(["First."])

    visitor.set("Seed", "")
    (tmp_path / "notes.png").write_text("not a picture")
    visitor.send("Keep these words.", tmp_path / "notes.png")
    expect(visitor.notes).to_contain_text("notes.png is not an image")
    expect_draft(visitor, "Keep these words.", 1)


def test_clearing_can_be_undone(visitor, tap, picture):
    visitor.ask("First.", picture)
    visitor.box.fill("A draft")
    visitor.button("Clear", within="#conversation").dblclick()
    expect(visitor.questions).to_have_count(0)
    expect(visitor.preview).to_contain_text("Add a picture")
    visitor.button("Bring it back").click()
    expect(visitor.said()).to_have_text(["First."])
    expect_draft(visitor, "A draft", 0)

    visitor.button("Clear", within="#conversation").click()
    visitor.ask("Anew.")
    assert "First." not in tap.last_text and not tap.prompts[-1].media
    assert "First." not in visitor.page.evaluate("JSON.stringify([localStorage, sessionStorage])")


def test_a_draft_outlasts_an_edit_and_an_undo(visitor, tap, picture):
    visitor.ask("First.")
    visitor.attach(picture)
    visitor.box.fill("A draft")
    visitor.button("Edit").click()
    expect_draft(visitor, "First.", 0)
    visitor.button("Cancel the edit").click()
    expect_draft(visitor, "A draft", 1)

    visitor.button("Edit").click()
    visitor.send("Changed.")
    expect(visitor.said()).to_have_text(["Changed."])
    expect_draft(visitor, "A draft", 1)

    visitor.button("Undo").click()
    expect_draft(visitor, "Changed.\n\nA draft", 1)
    visitor.button("Bring it back").click()
    visitor.wait_for("Yes.")
    expect_draft(visitor, "A draft", 1)


def test_what_is_typed_right_after_enter_is_kept(visitor, tap):
    visitor.box.focus()
    visitor.page.keyboard.type("First.\nand on")
    visitor.wait_for("Yes.")
    expect(visitor.said()).to_have_text(["First."])
    expect_draft(visitor, "and on", 0)

    visitor.set("Seed", "abc")
    visitor.box.focus()
    visitor.page.keyboard.type("\n")
    expect(visitor.notes).to_contain_text("Not sent")
    expect_draft(visitor, "and on", 0)


def test_a_retry_during_an_edit_adds_no_turn(visitor, tap):
    visitor.ask("First.")
    visitor.button("Edit").click()
    expect(visitor.box).to_have_value("First.")
    tap.script = ["Again."]
    visitor.button("Retry").click()
    visitor.wait_for("Again.")
    tap.script = ["Edited."]
    visitor.box.press("Enter")
    visitor.wait_for("Edited.")
    expect(visitor.said()).to_have_text(["First."])


def test_on_a_phone_only_a_visible_button_removes_a_file(arrive, picture):
    visitor = arrive(**PHONE)
    visitor.attach(picture)
    thumbnail = visitor.thumbnails.locator("img")
    thumbnail.tap(force=True)
    expect(thumbnail).to_have_js_property("naturalWidth", 560)
    remove = visitor.thumbnails.get_by_role("button", name="Remove file")
    expect(remove).to_have_css("opacity", "1")
    assert min(remove.bounding_box()[side] for side in ("width", "height")) >= 24
    remove.tap()
    expect(visitor.thumbnails).to_have_count(0)


def test_earlier_conversations_are_reopened_renamed_and_deleted(visitor, tap, picture):
    visitor.set("System prompt", "Be brief.")
    visitor.ask("About cats.", picture)
    visitor.button("New chat").click()
    visitor.set("System prompt", "")
    visitor.ask("About dogs.")
    visitor.ask("And wolves.")
    visitor.button("Edit").first.click()
    visitor.send("About birds.")
    expect(visitor.notes).to_contain_text("is kept under Conversations")

    visitor.page.evaluate("sessionStorage.clear()")  # as in a new window
    visitor.page.reload()
    page, rows = visitor.page, visitor.page.locator("chat-list li")
    visitor.button("Conversations").click()
    expect(rows).to_contain_text(["About birds.", "About dogs. (before an edit)", "About cats."])
    expect(page.locator("chat-list")).to_contain_text(
        "until you delete them. The server keeps their files for 24 hours"
    )
    visitor.button("Rename About cats.").click()
    page.keyboard.type("<b>Cats</b>\n")
    visitor.button("Delete About birds.").click()
    expect(rows).to_have_count(2)
    rows.get_by_text("<b>Cats</b>").click()
    expect(visitor.said()).to_have_text(["About cats."])
    expect(page.locator("#conversation img")).to_have_js_property("naturalWidth", 560)
    expect(visitor.field("System prompt")).to_have_value("Be brief.")
    visitor.button("Bring it back").click()
    expect(visitor.said()).to_have_text(["About birds."])


STORED = """
const key = "vergence:/sub/path/:";
const turns = [{text: "Stored.", files: [], reply: {id: "1", text: "**Read.**", facts: "float32", notices: []}}];
localStorage[key + "chat"] = JSON.stringify({version: 1, value: "a"});
localStorage[key + "chat/a"] = JSON.stringify({version: 1, value: {id: "a", changed: 1, turns, system: "Be brief."}});
localStorage[key + "draft/a"] = JSON.stringify({version: 1, value: {text: "A draft", files: []}});
localStorage[key + "chat/b"] = JSON.stringify({version: 2, value: "of a later release"});
localStorage[key + "chat/c"] = "{damaged";
"""


def test_version_1_of_the_store_opens_and_a_full_store_is_reported(visitor):
    visitor.page.evaluate(f"() => {{ sessionStorage.clear(); {STORED} }}")
    visitor.page.reload()
    expect(visitor.replies.locator("strong")).to_have_text("Read.")
    expect_draft(visitor, "A draft", 0)
    assert "later release" in visitor.page.evaluate("localStorage['vergence:/sub/path/:chat/b']")

    fill = "for (let size = 2 ** 23; size; size >>= 1) try { localStorage[size] = 'x'.repeat(size); } catch {}"
    visitor.page.evaluate(f"() => {{ {fill} }}")
    visitor.box.fill("A longer draft than there is room for. " * 9)
    expect(visitor.notes).to_contain_text("Not saved")
    visitor.box.fill("")
    expect(visitor.notes).to_have_count(0)


def test_an_export_is_imported_whole(visitor, stranger, tap, picture, tmp_path):
    reader, file = stranger, tmp_path / "saved.json"
    visitor.set("System prompt", "Be brief.")
    visitor.set("Most tokens", 25)
    visitor.set("Seed", 2**60 + 1)
    noise(56, 56).save(tmp_path / "zweites Bild ü.png")
    visitor.ask("Was ist das? 猫", picture, tmp_path / "zweites Bild ü.png")
    exported = visitor.download("Export JSON")
    assert visitor.downloaded_name.startswith("Was-ist-das-猫-")

    newer = json.loads(exported) | {"metadata": {"format": "vergence-conversation", "version": "2"}}
    for content, words in ((exported[:99], "is damaged"), ("[]", "is not an exported"), (json.dumps(newer), "Update")):
        file.write_text(content)
        reader.import_json(file)
        expect(reader.notes).to_contain_text(re.compile(f"Not imported. saved.json .*{words}"))
    file.write_text(exported, "utf-8-sig", newline="\r\n")
    reader.import_json(file)
    expect(reader.talk.get_by_alt_text("zweites Bild ü.png")).to_have_js_property("naturalWidth", 56)
    reader.button("Retry").click()
    reader.wait_for("image tokens")
    assert tap.prompts[0].token_ids == tap.prompts[1].token_ids
    assert [span.item.key for span in tap.prompts[0].spans] == [span.item.key for span in tap.prompts[1].spans]
    assert tap.samplings[0] == tap.samplings[1]

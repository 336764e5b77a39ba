"""The Compare tab, in a real Chromium."""

import json
import time

from playwright.sync_api import expect

from support.requests import noise
from support.servers import showing
from support.tiny import edit_json
from vergence.comparison.reference_process import REFERENCE


def slow_reference(python, job, listen):
    for _ in range(600):
        listen({"status": "Loading the reference"})
        time.sleep(0.1)


def test_a_turn_is_compared_saved_and_reopened(visit, tiny, tiny_copy, tmp_path, monkeypatch):
    other = tiny_copy("qwen2_vl")
    processor = json.loads((other / "processor_config.json").read_text())["image_processor"]
    edit_json(other / "processor_config.json", image_processor=processor | {"image_mean": [0.5] * 3})
    noise(150, 90).save(tmp_path / "picture.png")

    with showing(tiny("qwen2_vl"), {"max_new_tokens": 6}, reference=str(other)) as (_, client):
        visitor = visit(client.base_url)
        page, verdict = visitor.page, visitor.page.locator("#verdict")
        visitor.ask("What is <b>this</b>?", tmp_path / "picture.png")
        visitor.button("Compare with transformers").click()
        expect(verdict).to_contain_text("reference")
        expect(page.locator("#reply-0 .token")).to_have_count(6)
        expect(verdict).to_contain_text("Mismatch at pixels", timeout=180_000)
        expect(page.locator(".facts").last).to_contain_text("[image]What is <b>this</b>?")
        expect(page.locator(".fed img").last).to_have_js_property("naturalWidth", 140)
        expect(page.locator("#stage-plot circle")).to_have_count(9)
        page.locator("#reply-1 .text").nth(3).click()
        expect(page.locator("#candidates")).to_contain_text("Token 4:")
        saved = visitor.download("Save this comparison")

        reader = visit(client.base_url)
        reader.tab("Compare")
        reader.unfold("Open a saved comparison")
        newer = saved.replace('"version": 1', '"version": 7')
        for content, words in ((newer, "Update Vergence"), (saved[:500], "is damaged"), (saved, verdict.inner_text())):
            (tmp_path / "saved.json").write_text(content)
            reader.page.locator("#saved input[type=file]").set_input_files(tmp_path / "saved.json")
            expect(reader.page.locator("#verdict")).to_contain_text(words)
        expect(reader.page.locator("#stage-plot circle")).to_have_count(9)
        expect(reader.page.locator("#reply-0 .token")).to_have_count(6)

        monkeypatch.setattr(REFERENCE, "run", slow_reference)
        reader.button("Example").click()
        expect(reader.page.locator("#pictures")).to_contain_text("cat")
        expect(reader.page.locator("#verdict")).to_contain_text("Loading the reference")
        reader.button("Stop").click()
        expect(reader.page.locator("#verdict")).to_contain_text("The comparison was stopped.")

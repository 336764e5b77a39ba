import json

from playwright.sync_api import expect

from support.requests import noise
from support.servers import app
from support.tiny import edit_json

expect.set_options(timeout=120_000)


def test_a_comparison_is_run_saved_and_reopened(browser, tiny, tiny_copy, tmp_path):
    other = tiny_copy("qwen2_vl")
    processor = json.loads((other / "processor_config.json").read_text())["image_processor"]
    edit_json(other / "processor_config.json", image_processor=processor | {"image_mean": [0.5] * 3})
    noise(150, 90).save(tmp_path / "picture.png")

    def visit():
        page = browser.new_context().new_page()
        page.goto(url)
        page.get_by_role("tab", name="Compare").click()
        return page, page.locator("#verdict")

    with app("--model", tiny("qwen2_vl"), "--reference", other, "--max-new-tokens", 6) as server:
        url = server.url()
        page, verdict = visit()
        page.locator("#pictures input[type=file]").set_input_files(tmp_path / "picture.png")
        expect(page.locator("#pictures .file-preview")).to_be_visible()
        page.get_by_role("button", name="Compare", exact=True).last.click()
        expect(verdict).to_contain_text("reference")
        expect(page.locator("#reply-0 .token")).to_have_count(6)
        expect(verdict).to_contain_text("Mismatch at pixels")
        expect(page.locator(".fed img").last).to_have_js_property("naturalWidth", 140)
        expect(page.locator("#stage-plot circle")).to_have_count(9)
        page.locator("#reply-1 .token").nth(3).click()
        expect(page.locator("#candidates")).to_contain_text("Token 4:")
        with page.expect_download() as download:
            page.get_by_text("Save this comparison").click()
        download.value.save_as(tmp_path / "saved.json")

        page, reopened = visit()
        page.get_by_text("Open a saved comparison").click()
        page.locator("#saved input[type=file]").set_input_files(tmp_path / "saved.json")
        expect(reopened).to_have_text(verdict.inner_text())
        expect(page.locator("#stage-plot circle")).to_have_count(9)
        newer = (tmp_path / "saved.json").read_text().replace('"version": 1', '"version": 7')
        for content, cause in ((newer, "Update Vergence"), (newer[:500], "is damaged")):
            (tmp_path / "bad.json").write_text(content)
            page.locator("#saved input[type=file]").set_input_files(tmp_path / "bad.json")
            expect(reopened).to_contain_text(cause)
    assert "Traceback" not in server.output

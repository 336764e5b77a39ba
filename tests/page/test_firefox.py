"""The main path in the system's Firefox, which Playwright drives over WebDriver BiDi."""

import shutil

import pytest
from playwright.sync_api import expect

from support.scripted import Referee
from support.servers import hosting

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser(playwright):
    if not (firefox := shutil.which("firefox") or shutil.which("firefox-esr")):
        pytest.skip("there is no Firefox on the PATH")
    with playwright.firefox.launch(channel="moz-firefox", executable_path=firefox) as browser:
        yield browser


def test_attach_ask_slide_reload_and_compare(visit, host, tap, picture, monkeypatch):
    monkeypatch.setattr(host.engine, "compare", (referee := Referee()).compare)
    referee.may_end.release()
    with hosting(host) as client:
        visitor, tap.script = visit(client.base_url), None
        visitor.set("Longest reply", 3)
        assert " 324 image tokens" in visitor.ask("What is it?", picture)
        visitor.page.locator("[name=most_tokens] [type=range]").first.press("Home")
        expect(visitor.preview).to_contain_text("560 × 560 → 28 × 28")
        visitor.box.fill("A draft")

        visitor.page.reload()
        expect(visitor.box).to_have_value("A draft")
        expect(visitor.talk.locator("img")).to_have_js_property("naturalWidth", 560)
        expect(visitor.preview).to_contain_text("560 × 560 → 28 × 28")
        visitor.button("Compare with transformers").click()
        expect(visitor.page.locator("#verdict")).to_contain_text("The verdict on What is it?")

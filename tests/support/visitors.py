"""Someone who uses the page, in a real Chromium."""

import re
from urllib.parse import urlsplit

from playwright.sync_api import expect

expect.set_options(timeout=30_000)

PREFIX = "/sub/path"
ADA, ROOT_LOGIN = {"username": "ada", "password": "open sesame"}, {"username": "root", "password": "s3cret"}
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}


class Visitor:
    def __init__(self, browser, url, script="", login=None, **context):
        # Animations, drawn without a GPU, would take most of the time.
        self.context = browser.new_context(
            **{"viewport": {"width": 1280, "height": 800}, "reduced_motion": "reduce"} | context
        )
        self.page = page = self.context.new_page()
        self.requests, self.errors = [], []
        page.set_default_timeout(30_000)
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.add_init_script(script)
        if login:  # the browser remembers it. Playwright's `http_credentials` would turn the cache off
            page.goto(str(url.join("config").copy_with(**login)))
            self.requests.clear()
        page.goto(str(url))
        self.box = page.locator("#message textarea")
        self.questions = page.locator("#conversation .question")
        self.replies = page.locator("#conversation .bot-row")
        self.footnotes = page.locator("#conversation .footnote")
        self.stop = page.locator("#message .stop-button")
        self.thumbnails = page.locator("#message .thumbnail-item")
        self.talk = page.locator("#conversation")
        self.notes = page.locator("#talk .note")
        self.preview = page.locator("#preview")
        self.status = page.locator("#heading .status")
        expect(self.box).to_be_visible()

    def forget(self, url):
        """Leaves the page for a blank one of the same server, and clears all that the browser has kept."""
        self.context.set_offline(False)
        self.page.goto(str(url.join("health")))
        self.page.evaluate("localStorage.clear(), sessionStorage.clear()")
        self.context.clear_cookies()
        self.requests.clear()

    @property
    def hosts(self):
        return {urlsplit(url).hostname for url in self.requests if url.startswith(("http", "ws"))}

    def status_of(self, address):
        return self.page.evaluate("async address => (await fetch(address, {cache: 'no-store'})).status", address)

    def button(self, name, within="body"):
        return self.page.locator(within).get_by_role("button", name=name, exact=True)

    def tab(self, name):
        self.page.get_by_role("tab", name=name).click()

    def tab_to(self, selector, key="Tab"):
        for _ in range(40):
            self.page.keyboard.press(key)
            if self.page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        raise AssertionError(f"{key} does not reach {selector}")

    def unfold(self, title):
        heading = self.page.locator("button.label-wrap:visible", has_text=title)
        if "open" not in heading.get_attribute("class").split():
            heading.click()

    def field(self, label):
        if not label.startswith(("Most", "Fewest")):
            self.unfold("System prompt and sampling")
        name = re.compile(f"^\\s*(number input for )?{label}")
        return self.page.get_by_label(name).locator("visible=true").first

    def set(self, label, value):
        """Key by key, since a browser may drop some."""
        (field := self.field(label)).clear()
        field.press_sequentially(str(value))
        field.blur()

    def attach(self, *files):
        before = self.thumbnails.count()
        self.page.locator("#message input[type=file]").set_input_files(files)
        expect(self.thumbnails).to_have_count(before + len(files))

    def send(self, text, *files):
        if files:
            self.attach(*files)
        self.box.fill(text)
        self.box.press("Enter")

    def ask(self, text, *files):
        """Returns the note under the finished reply."""
        before = self.footnotes.count()
        self.send(text, *files)
        expect(self.footnotes).to_have_count(before + 1)
        expect(self.stop).to_have_count(0)
        return self.footnotes.last.inner_text()

    def wait_for(self, words):
        """Until the last reply has ended, with these words in it."""
        expect(self.replies.last.filter(has=self.page.locator(".footnote"))).to_contain_text(words)
        expect(self.stop).to_have_count(0)

    def download(self, button):
        with self.page.expect_download() as download:
            self.button(button).click()
        self.downloaded_name = download.value.suggested_filename
        return download.value.path().read_text()

    def import_json(self, path):
        self.page.get_by_label("Import a conversation").set_input_files(path)

    def name_fields(self, **types):
        self.button("Fields").click()
        for number, (name, kind) in enumerate(types.items(), 1):
            self.page.get_by_role("textbox", name=f"Name of field {number}").press_sequentially(name)
            self.page.get_by_role("combobox", name=f"Type of field {number}").select_option(kind)

    def said(self):
        return self.page.locator("#conversation .words")

"""The page as users start it, with a real model, in a real Chromium."""

import re

import pytest
from playwright.sync_api import expect

from support.requests import SMOLVLM
from support.servers import app

# A reply may end between two polls, so the page itself notes each state of it.
NOTE_REPLIES = """() => {
    window.shown = [];
    new MutationObserver(() => shown.push(document.querySelector("#conversation .bot-row")?.innerText ?? ""))
        .observe(document.body, {childList: true, characterData: true, subtree: true});
}"""


@pytest.mark.slow
@pytest.mark.real_weights
def test_one_click_on_the_cat_streams_a_reply_that_says_cat(visit):
    with app("--model", SMOLVLM, "--max-new-tokens", 40) as server:
        visitor = visit(server.url())
        visitor.page.evaluate(NOTE_REPLIES)
        visitor.page.locator("#conversation .example", has_text="Describe this image.").click()
        expect(visitor.footnotes).to_have_count(1)
        two_words = re.search(r"\w+ \w+", visitor.replies.locator(".answer p").first.inner_text())[0]
        early = [text for text in visitor.page.evaluate("shown") if two_words in text and "token" not in text]
        assert early, "the reply came all at once"
        assert re.search(r"\bcat\b", visitor.replies.inner_text())
        assert "prompt tokens cached" in visitor.ask("What colour are its eyes?")
        assert visitor.hosts == {"127.0.0.1"}
    assert "Traceback" not in server.output

"""The page as users start it, with a real model, in a real Chromium."""

import re

import pytest
from playwright.sync_api import expect

from support.requests import SMOLVLM
from support.servers import app


@pytest.mark.slow
@pytest.mark.real_weights
def test_one_click_on_the_cat_streams_a_reply_that_says_cat(visit):
    with app("--model", SMOLVLM, "--max-new-tokens", 40) as server:
        visitor = visit(server.url())
        visitor.page.locator("#conversation .example", has_text="Describe this image.").click()
        expect(visitor.replies.locator(".answer p")).to_contain_text(re.compile(r"\w+ \w+"))
        early = visitor.replies.inner_text()
        expect(visitor.footnotes).to_have_count(1)
        assert "token" not in early, "the reply came all at once"
        assert re.search(r"\bcat\b", visitor.replies.inner_text())
        assert "prompt tokens cached" in visitor.ask("What colour are its eyes?")
        assert visitor.hosts == {"127.0.0.1"}
    assert "Traceback" not in server.output

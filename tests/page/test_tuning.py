"""Tuning on the Batch tab, in a real Chromium."""

import re

import pytest
from playwright.sync_api import expect

from support.requests import noise, saved
from vergence import Engine, Probe
from vergence_demo.page.tune.job import TuneJob

pytestmark = pytest.mark.slow


@pytest.fixture
def needs_pixels(monkeypatch):
    """Every engine reads a picture right from 25 tokens on."""
    plain = Engine.submit

    def submit(engine, prompt, sampling, **more):
        words = "It says 42." if prompt.image_tokens >= 25 else "<b>It is blurred."
        forced = [*engine.tokenize(words, add_special_tokens=False), min(engine.tokenizer.stop_ids)]
        return plain(engine, prompt, sampling, Probe(forced), **more)

    monkeypatch.setattr(Engine, "submit", submit)


def fill_in(visitor, folder, count):
    for seed in range(count):
        noise(280, 280, seed).save(folder / f"{seed}.png")
    visitor.tab("Batch")
    visitor.page.locator("batch-files [multiple]").set_input_files(sorted(folder.glob("*.png")))
    visitor.page.get_by_role("textbox", name="Prompt").fill("What does it say?")
    visitor.page.get_by_text("Find the cheapest setting").click()
    return visitor.page.locator("tune-job")


def test_a_visitor_finds_the_fewest_pixels_and_applies_them(visitor, needs_pixels, tmp_path):
    page, card = visitor.page, fill_in(visitor, tmp_path, 6)
    expect(page.locator("tune-form")).to_contain_text("the operator's to try")
    (tokens := page.get_by_role("textbox", name="Tokens for an image to try")).fill("few")
    visitor.button("Tune").click()
    expect(page.locator("#batch-note")).to_contain_text("must be whole numbers")
    tokens.fill("25, 4")
    for content, outcome in (("name,n\n", "truth.csv has no column `id`"), ("id;n\n0.png;42\n1.png;42", "Recommended")):
        (tmp_path / "truth.csv").write_text(content)
        page.locator("tune-form [type=file]").set_input_files(tmp_path / "truth.csv")
        expect(page.locator("tune-form")).to_contain_text("Scored against truth.csv")
        visitor.button("Tune").dblclick()
        expect(card).to_contain_text(outcome)
        visitor.button("Remove the expected values").click()
    expect(card).to_contain_text("too few to tell")

    visitor.button("Tune").click()
    expect(card).to_contain_text("worse")
    page.reload()
    expect(card).to_contain_text(f"Setting 2: --max-pixels {25 * 28 * 28}")
    expect(card.locator("circle")).to_have_count(3)
    expect(card.locator(".changes tr").nth(1)).to_contain_text(re.compile(r"0\.png.*It says 42\.<b>It is blurred"))
    visitor.button("Apply it").click()
    for tab in ("Batch", "Chat"):
        visitor.tab(tab)
        expect(page.get_by_role("textbox", name="number input for Most tokens")).to_have_value("25")


def test_the_operator_tries_a_dtype_and_the_engine_is_put_back(operator, host, needs_pixels, tmp_path):
    card, before, generation = fill_in(operator, tmp_path, 1), host.engine.info.dtype, host.generation
    other = "float32" if before != "float32" else "bfloat16"
    operator.page.get_by_role("textbox", name="Tokens for an image to try").fill("25")
    operator.page.get_by_role("group", name="Language model's dtypes").get_by_label(other).check()
    operator.button("Tune").click()
    expect(card.locator("circle")).to_have_count(4, timeout=60_000)
    expect(card).to_contain_text(f"--dtype {other}")
    assert (host.engine.info.options, host.generation) == (host.flags, generation + 2)


def test_a_change_that_is_cancelled_ends_the_tuning_but_not_its_way_back(operator, host, monkeypatch, tmp_path):
    plain, check = Engine.submit, TuneJob._check_engine

    def check_and_cancel(job):
        try:
            check(job)
        finally:
            host.cancel_reload()

    def submit(engine, *request, **more):
        if engine.info.dtype == "bfloat16":
            monkeypatch.setattr(Engine, "submit", plain)
            host.reload(attention="sdpa")  # which waits for the tuning's lease
            monkeypatch.setattr(TuneJob, "_check_engine", check_and_cancel)
        return plain(engine, *request, **more)

    monkeypatch.setattr(Engine, "submit", submit)
    card = fill_in(operator, tmp_path, 1)
    operator.page.get_by_role("textbox", name="number input for Longest reply").fill("2")
    operator.page.get_by_role("group", name="Language model's dtypes").get_by_label("bfloat16").check()
    operator.button("Tune").click()
    expect(card).to_contain_text("The operator has changed the engine", timeout=60_000)
    assert host.engine.info.options == host.flags


def test_a_visitor_cannot_reload_the_engine_by_tuning(client):
    file = client.post("/page/files?name=a.png&unread=true", content=saved(noise(56, 56))).json()
    order = {"files": [file], "prompt": "What?", "tries": {"dtype": ["bfloat16"]}}
    assert "the operator's" in client.post("/page/tuning", json=order).json()["refusal"]

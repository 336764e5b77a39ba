"""The Batch tab: its main path in a real Chromium, and the rest by its routes."""

import csv
import json
import re
import threading

import pytest
from playwright.sync_api import expect

from support.pdfs import greys
from support.requests import eventually, noise, saved
from support.scripted import doubt
from vergence import Engine, Probe

pytestmark = pytest.mark.slow


@pytest.fixture
def turnstile(host, monkeypatch):
    """Each of a job's items waits for a turn, and then is answered with its picture's width."""
    engine, turns = host.engine, threading.Semaphore(0)

    def submit(prompt, sampling, **more):
        if not prompt.media:
            return Engine.submit(engine, prompt, sampling, **more)
        assert turns.acquire(timeout=60)
        text = json.dumps({"width": prompt.media[0].size[0], "note": "=1+1"})
        forced = [*engine.tokenize(text, add_special_tokens=False), min(engine.tokenizer.stop_ids)]
        return Engine.submit(engine, prompt, sampling, Probe(forced), **more)

    monkeypatch.setattr(engine, "submit", submit)
    yield turns
    turns.release(99)


def test_a_folder_becomes_rows_across_a_reload_and_a_stop(visitor, stranger, turnstile, monkeypatch, tmp_path):
    (folder := tmp_path / "scans").mkdir()
    for name, width in (("2.png", 56), ("10.tiff", 84), (".hidden.png", 28)):
        noise(width, 56).save(folder / name)
    (folder / "<b>broken.jpg").write_text("not a picture")
    (folder / "report.pdf").write_bytes(greys(10, 240))
    doubt(monkeypatch, 84)
    page, card, rows = visitor.page, visitor.page.locator("batch-job"), visitor.page.locator("tr.item")
    visitor.tab("Batch")
    visitor.button("Start").click()
    expect(page.locator("#batch-note")).to_contain_text("Add some files first")
    page.locator("batch-files [webkitdirectory]").set_input_files(folder)
    expect(page.locator("#batch-note")).to_contain_text("Skipped. 1 hidden file.")
    page.get_by_role("textbox", name="Prompt").fill("How wide?")
    visitor.name_fields(width="whole number", note="short text")
    visitor.button("Start").click()
    turnstile.release()
    expect(card).to_contain_text("5 items: 1 done, 1 failed")

    page.reload()
    expect(rows).to_contain_text([re.compile("<b>broken.jpg.*is not an image"), "2.png"])
    expect(page.get_by_role("textbox", name="Prompt")).to_have_value("How wide?")
    stranger.set("Longest reply", 2)
    assert "length limit" in stranger.ask("Is there room for me?")
    stranger.tab("Batch")
    expect(stranger.page.locator("batch-jobs")).to_contain_text("Ask the same of many")
    address = visitor.button("Download CSV").evaluate("link => link.href")
    assert [one.status_of(address) for one in (visitor, stranger)] == [200, 400]

    visitor.button("Stop").click()
    expect(card).to_contain_text("Stopping")
    turnstile.release()
    expect(card).to_contain_text(re.compile("Stopped.*3 left"))
    visitor.button("Go on").click()
    turnstile.release(3)  # and no more, so what was done is not read again
    expect(card).to_contain_text("Finished. 5 items: 4 done, 1 failed, 0 cut off, 1 doubtful")
    expect(card.locator("td:has(> .doubtful)")).to_have_text("84 25%")

    table = list(csv.reader(visitor.download("Download CSV").removeprefix("\ufeff").splitlines()))
    assert [row[:3] for row in table[:1] + table[2:]] == [
        ["id", "width", "note"],
        *(["scans/" + name, str(width), "'=1+1"] for name, width in (("2.png", 56), ("10.tiff", 84))),
        *([f"scans/report.pdf#page={number}", "168", "'=1+1"] for number in (1, 2)),
    ]
    assert [json.loads(line)["id"] for line in visitor.download("Download JSONL").splitlines()] == [
        row[0] for row in table[1:]
    ]
    visitor.button("Show the 2 to check").click()
    expect(rows).to_have_count(2)
    card.locator(".doubtful").click()
    expect(page.locator("dialog img")).to_have_js_property("naturalWidth", 84)
    page.keyboard.press("ArrowLeft")
    expect(page.locator("dialog")).to_contain_text("There is no picture to show")
    page.keyboard.press("Escape")
    page.once("dialog", lambda question: question.accept())
    visitor.button("Delete").click()
    expect(page.locator("batch-jobs")).to_contain_text("Ask the same of many")


def start(client, *contents, **order):
    files = [client.post("/page/files?name=a.png&unread=true", content=content).json() for content in contents]
    return client.post("/page/batches", json={"files": files, "prompt": "How wide?"} | order).json()


def card_of(client, name, first=0):
    topic = f"batch/{name}/{first}/all"
    return client.post("/page/news", json={"tags": {topic: ""}}).json()["changed"][topic]["value"]


def test_a_job_gives_way_to_a_change_of_the_model(client, host, turnstile):
    name = start(client, *(saved(noise(56, 56, seed)) for seed in range(3)))
    turnstile.release()
    eventually(lambda: "1 done" in card_of(client, name))
    assert "Another job of yours" in start(client, saved(noise(9, 9)))["refusal"]
    reload = host.reload(dtype="bfloat16")
    eventually(lambda: "Stopping" in card_of(client, name))
    turnstile.release()
    assert reload.ended.wait(60) and not reload.failure
    assert re.search("gave way.*1 done.*2 left", card := card_of(client, name)) and "Go on" not in card


def test_files_of_one_name_are_told_apart_and_rows_come_in_pages(client):
    name = start(client, *(b"broken %d" % number for number in (*range(30), 0)))
    eventually(lambda: "30 items: 0 done, 30 failed" in card_of(client, name) and "Finished" in card_of(client, name))
    assert re.findall(r'name="item" value="(.*?)"', card_of(client, name, 25)) == [
        f"a ({n}).png" for n in range(26, 31)
    ]


@pytest.mark.parametrize(
    ("order", "words"),
    [
        ({"format": {"mode": "fields", "fields": [{"name": "a"}, {"name": " a"}]}}, "Two fields have the name “a”"),
        ({"format": {"mode": "schema", "text": "{'a': 1}"}}, "The schema is not JSON"),
        ({"numbers": {"max_tokens": "0"}}, "“Longest reply, in tokens” must be"),
        ({"files": [{"name": "gone.png", "id": "0" * 32}]}, "gone.png is no longer on the server"),
    ],
)
def test_a_faulty_order_is_refused_at_once(client, order, words):
    assert words in start(client, b"", **order)["refusal"]

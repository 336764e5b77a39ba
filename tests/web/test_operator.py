"""What only the operator may do on the page, in a real Chromium."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from support.requests import eventually
from support.servers import showing
from vergence import SetupError
from vergence.executor.local import LocalExecutor

ADA, ROOT = {"username": "ada", "password": "open sesame"}, {"username": "root", "password": "s3cret"}
OPERATORS_ROUTES = ("set_", "load_", "cancel_reload", "check", "plan", "prepare", "stop_checkpoint")

# Joins Gradio's queue as the page's own code does, with no control involved. Returns how the event ended.
CALL = """async ([index, data]) => {
    const session_hash = `direct${index}`, body = JSON.stringify({fn_index: index, data, session_hash});
    await fetch("gradio_api/queue/join", {method: "POST", body, headers: {"content-type": "application/json"}});
    const events = new EventSource(`gradio_api/queue/data?session_hash=${session_hash}`);
    return new Promise((resolve) => events.onmessage = ({data}) => {
        const message = JSON.parse(data);
        if (message.msg === "process_completed") events.close(), resolve(message.output.error ?? "done");
    });
}"""


@pytest.fixture(scope="module")
def server(endless):
    with showing(endless, auth="ada:open sesame", operator="root:s3cret") as running:
        yield running


@pytest.fixture
def host(server, endless):
    yield (host := server[0])
    if host.engine.options != host.flags:
        assert host.reload(model=str(endless)).ended.wait(60)


@pytest.fixture
def url(server):
    return server[1].base_url


def toggle(visitor, option, value):
    return visitor.page.locator(f"#toggle-{option} button").get_by_text(value, exact=True)


def test_a_dtype_switch_waits_for_another_visitors_reply(visit, host, url, picture, monkeypatch):
    visitor, operator = visit(url, http_credentials=ADA), visit(url, http_credentials=ROOT)
    first, may_go_on, launch = host.engine, threading.Event(), host.engine.loop.executor.launch
    monkeypatch.setattr(first.loop.executor, "launch", lambda step: may_go_on.wait(60) and launch(step))
    visitor.set("Longest reply", 20)
    visitor.set("Most tokens", 25)
    visitor.send("What is it?", picture)
    expect(visitor.stop).to_be_visible()

    toggle(operator, "dtype", "bfloat16").click()
    expect(operator.page.locator("#engine-news")).to_contain_text("Waiting for 1 running request to end")
    expect(visitor.status).to_contain_text("Reloading")
    operator.set("Longest reply", 2)
    operator.send("Sent meanwhile.")
    expect(operator.toasts).to_contain_text("as soon as it is back")
    assert host.engine is first
    may_go_on.set()

    expect(visitor.footnotes).to_contain_text("Cut off at the length limit")
    expect(visitor.footnotes).to_contain_text("25 image tokens · float32")
    expect(operator.footnotes).to_contain_text("bfloat16, vision float32")
    expect(visitor.status).to_contain_text("bfloat16, vision float32")
    expect(toggle(visitor, "dtype", "bfloat16")).to_contain_class("primary")
    assert "25 image tokens · bfloat16, vision float32" in visitor.ask("And now?")


def test_after_a_failed_reload_the_earlier_model_serves(visit, host, url, monkeypatch, tmp_path):
    load = LocalExecutor.load

    def load_or_fail(executor, setup, progress):
        if setup.vision_dtype == "bfloat16":
            raise SetupError("Memory ran out.")
        return load(executor, setup, progress)

    monkeypatch.setattr(LocalExecutor, "load", load_or_fail)
    operator, generation = visit(url, http_credentials=ROOT), host.generation
    news = operator.page.locator("#engine-news")
    toggle(operator, "vision_dtype", "bfloat16").click()
    expect(news).to_have_text("Not changed. Memory ran out. The earlier model is serving.")
    expect(toggle(operator, "vision_dtype", "float32")).to_contain_class("primary")
    assert host.generation == generation + 1
    operator.set("Longest reply", 2)
    assert operator.ask("Still there?").endswith("float32")

    operator.page.get_by_label("Model", exact=True).fill(str(tmp_path))
    operator.button("Load this model", within="#engine").click()
    expect(news).to_contain_text("config.json")
    assert host.generation == generation + 1, "a fault that a check can find unloads nothing"
    assert operator.page.request.get(f"{url}/health").status == 200


def test_a_change_can_be_cancelled_after_a_refresh_and_twice(visit, host, url, monkeypatch):
    load, may_load = LocalExecutor.load, threading.Event()

    def load_when_told(executor, setup, progress):
        assert may_load.wait(60)
        host.cancel_reload()  # the second time, while the earlier model loads again
        return load(executor, setup, progress)

    monkeypatch.setattr(LocalExecutor, "load", load_when_told)
    reload = host.reload(dtype="bfloat16")
    cancel = visit(url, http_credentials=ROOT).button("Cancel the change", within="#engine")
    cancel.click()
    expect(cancel).to_be_hidden()
    assert reload.cancelled
    may_load.set()
    assert reload.ended.wait(60)
    assert (reload.failure, bool(host.engine.loop.trouble)) == ("The change was cancelled.", False)
    assert host.engine.decisions.setup.dtype == "float32"


def test_a_choice_that_cannot_run_is_disabled_with_its_reason(visit, url):
    operator = visit(url, http_credentials=ROOT)
    expect(toggle(operator, "attention", "sdpa")).to_be_enabled()
    expect(toggle(operator, "attention", "flash-attn")).to_be_disabled()  # it takes no float32, on any hardware
    expect(operator.page.locator("#toggle-attention")).to_contain_text("flash-attn: ")


def test_a_visitor_is_refused_on_each_of_the_operators_routes(visit, host, url, endless):
    visitor, generation = visit(url, http_credentials=ADA), host.generation
    expect(visitor.page.locator("#engine-note")).to_contain_text("Log in as the operator")
    expect(toggle(visitor, "dtype", "bfloat16")).to_be_disabled()
    visitor.tab("Checkpoints")
    expect(visitor.page.locator("#checkpoints-lock")).to_contain_text("it is the operator's")
    expect(visitor.button("Check")).to_be_hidden()

    config = visitor.page.evaluate("fetch('config').then(response => response.json())")
    values = {one["id"]: one["props"].get("value") for one in config["components"]}
    values |= {
        one["id"]: str(endless) for one in config["components"] if one["props"].get("label") in ("Model", "Checkpoint")
    }
    calls = {
        event["api_name"]: [event["id"], [values[source] for source in event["inputs"]]]
        for event in config["dependencies"]
        if event["api_name"].startswith(OPERATORS_ROUTES)
    }
    assert len(calls) == 19
    for name, call in calls.items():
        assert visitor.page.evaluate(CALL, call) == "Only the operator may do that.", name
    assert (host.generation, host.reloading) == (generation, None)

    assert visit(url, http_credentials=ROOT).page.evaluate(CALL, calls["set_deterministic_true"]) == "done"
    assert host.engine.options.deterministic


def test_a_checkpoint_is_checked_repaired_and_loaded(visit, host, url, tiny_copy, tmp_path, picture):
    broken, mended = tiny_copy("smolvlm"), tmp_path / "mended"
    (broken / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"<b>x</b>": "gone.safetensors"}}))
    (broken / "processor_config.json").unlink()
    operator = visit(url, http_credentials=ROOT)
    page, news = operator.page, operator.page.locator("#checkpoint-news")
    operator.tab("Checkpoints")
    expect(field := page.get_by_role("textbox", name="Checkpoint")).to_have_value(host.first_model)
    field.fill(str(broken))
    operator.button("Check").click()
    expect(news).to_contain_text("cannot load as it is. A repaired copy would load.")
    expect(page.locator("#checkpoint-details .finding.bad").first).to_contain_text(".json")
    expect(operator.button("Load this model", within="#checkpoints")).to_be_hidden()

    page.get_by_label("Folder for a repaired copy").fill(str(mended))
    operator.button("Show the plan").click()
    expect(news).to_contain_text(f"will be written to {mended}")
    assert not mended.exists()
    operator.button("Write the copy").click()
    expect(news).to_contain_text(f"The copy is in {mended}")
    operator.button("Load this model", within="#checkpoints").click()
    expect(operator.status).to_contain_text(str(mended))

    operator.tab("Chat")
    expect(page.locator("#side")).to_contain_text("views, ")  # the sliders now go by tiles
    operator.set("Longest reply", 2)
    operator.set("Most tokens", 80)
    operator.attach(picture)
    expect(operator.preview).to_contain_text("80 tokens · 560 × 560 → 128 × 128, in 2 × 2 tiles and an overview")
    expect(operator.preview.locator(".tiles")).to_have_attribute("d", "M64 0V128M0 64H128")
    assert " 80 image tokens" in operator.ask("What is it?")


def test_a_text_only_model_takes_the_picture_controls_away(visit, host, url, tiny):
    visitor = visit(url, http_credentials=ADA)
    assert host.reload(model=str(tiny("gpt2"))).ended.wait(60)
    expect(visitor.preview).to_contain_text("This model takes text only")
    expect(visitor.button("Webcam")).to_be_hidden()
    expect(visitor.page.locator("#side").get_by_text("Most tokens")).to_be_hidden()
    visitor.page.locator("#conversation .example", has_text="A telescope").click()
    expect(visitor.footnotes).to_contain_text("first token after")


def test_the_api_waits_for_a_reload_which_can_be_cancelled(host, server):
    client, first, login = server[1], host.engine, tuple(ADA.values())
    question = {"prompt": "Hello", "max_tokens": 1}
    may_go_on, launch = threading.Event(), first.loop.executor.launch
    with ThreadPoolExecutor() as pool, pytest.MonkeyPatch.context() as patch:
        patch.setattr(first.loop.executor, "launch", lambda step: may_go_on.wait(60) and launch(step))
        running = pool.submit(client.post, "/v1/completions", json=question, auth=login)
        eventually(lambda: first.loop.open_requests)
        cancelled = host.reload(dtype="bfloat16")
        eventually(lambda: client.get("/health").status_code == 503)
        host.cancel_reload()
        assert cancelled.ended.wait(60) and cancelled.failure == "The change was cancelled."
        assert client.get("/health").status_code == 200

        host.reload(dtype="bfloat16")
        eventually(lambda: host.paused)
        waiting = pool.submit(client.post, "/v1/completions", json=question, auth=login)
        may_go_on.set()
        assert [one.result().status_code for one in (running, waiting)] == [200, 200]
    assert host.engine.decisions.setup.dtype == "bfloat16"
    assert 'vergence_replies_total{reason="length"} 1.0' in client.get("/metrics", auth=login).text

"""What only the operator may do on the page, in a real Chromium."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

import vergence_ckpt
from support.requests import eventually
from support.visitors import ADA, PREFIX, ROOT_LOGIN
from vergence import Engine, SetupError

pytestmark = pytest.mark.slow


@pytest.fixture
def held(host, monkeypatch):
    """The engine takes no step until this event is set."""
    may_go_on, executor = threading.Event(), host.engine._loop.executor
    launch = executor.launch
    monkeypatch.setattr(executor, "launch", lambda step: may_go_on.wait(60) and launch(step))
    yield may_go_on
    may_go_on.set()


def toggle(visitor, option, value):
    return visitor.page.locator(f"#toggle-{option} button").get_by_text(value, exact=True)


def check(operator, model):
    operator.tab("Checkpoints")
    expect(field := operator.page.get_by_role("textbox", name="Checkpoint")).not_to_have_value("")
    field.fill(str(model))
    operator.button("Check").click()
    return operator.page.locator("#checkpoint-news")


def test_a_dtype_switch_waits_for_another_visitors_reply(visitor, operator, host, held, picture):
    first = host.engine
    visitor.set("Longest reply", 20)
    visitor.set("Most tokens", 25)
    visitor.send("What is it?", picture)
    expect(visitor.stop).to_be_visible()

    toggle(operator, "dtype", "bfloat16").click()
    expect(operator.page.locator("#engine-news")).to_contain_text("Waiting for 1 running request to end")
    expect(visitor.status).to_contain_text("Reloading")
    operator.set("Longest reply", 2)
    operator.send("Sent meanwhile.")
    expect(operator.replies).to_contain_text("as soon as it is back")
    assert host.engine is first
    held.set()

    expect(visitor.footnotes).to_contain_text("Cut off at the length limit")
    expect(visitor.footnotes).to_contain_text(re.compile("25 image tokens.* · float32"))
    expect(operator.footnotes).to_contain_text("bfloat16, vision float32")
    expect(visitor.status).to_contain_text("bfloat16, vision float32")
    expect(toggle(visitor, "dtype", "bfloat16")).to_have_attribute("aria-pressed", "true")
    assert re.search("25 image tokens · .*bfloat16, vision float32", visitor.ask("And now?"))


def test_after_a_failed_reload_the_earlier_model_serves(operator, host, client, monkeypatch, tmp_path):
    def start_or_fail(options, **more):
        if options.vision_dtype == "bfloat16":
            raise SetupError("Memory ran out.")
        return start(options, **more)

    start, generation = Engine.from_options, host.generation
    monkeypatch.setattr(Engine, "from_options", start_or_fail)
    news = operator.page.locator("#engine-news")
    toggle(operator, "vision_dtype", "bfloat16").click()
    expect(news).to_have_text("Not changed. Memory ran out. The earlier model is serving.")
    expect(toggle(operator, "vision_dtype", "float32")).to_have_attribute("aria-pressed", "true")
    assert host.generation == generation + 1
    operator.set("Longest reply", 2)
    assert operator.ask("Still there?").endswith("float32")

    operator.page.get_by_label("Model", exact=True).fill(str(tmp_path))
    operator.button("Load this model", within="#engine").click()
    expect(news).to_contain_text("config.json")
    assert host.generation == generation + 1, "a fault that a check can find unloads nothing"
    assert client.get("/health").status_code == 200


def test_a_change_can_be_cancelled_after_a_refresh_and_twice(operator, host, monkeypatch):
    def start_when_told(options, **more):
        assert may_load.wait(60)
        host.cancel_reload()  # the second time, while the earlier model loads again
        return start(options, **more)

    start, may_load = Engine.from_options, threading.Event()
    monkeypatch.setattr(Engine, "from_options", start_when_told)
    reload = host.reload(dtype="bfloat16")
    operator.page.reload()
    cancel = operator.button("Cancel the change", within="#side")
    cancel.click()
    expect(cancel).to_be_hidden()
    assert reload.cancelled
    may_load.set()
    assert reload.ended.wait(60)
    assert (reload.failure, host.health().ok) == ("The change was cancelled.", True)
    assert host.engine.info.dtype == "float32"


def test_a_choice_that_cannot_run_is_disabled_with_its_reason(operator):
    expect(toggle(operator, "attention", "sdpa")).to_be_enabled()
    expect(toggle(operator, "attention", "flash-attn")).to_be_disabled()  # it takes no float32, on any hardware
    expect(operator.page.locator("#engine")).to_contain_text("flash-attn: ")


def test_a_visitor_is_refused_on_each_of_the_operators_routes(visitor, host, client, endless):
    generation = host.generation
    expect(visitor.page.locator("#engine-note")).to_contain_text("Log in as the operator")
    expect(toggle(visitor, "dtype", "bfloat16")).to_be_disabled()
    visitor.tab("Checkpoints")
    expect(visitor.page.locator("#checkpoints-lock")).to_contain_text("it is the operator's")
    expect(visitor.button("Check")).to_be_hidden()

    def call(event, login):
        body = {"data": [values[source] for source in event["inputs"]], "fn_index": event["id"]}
        body["event_data"] = {"name": "deterministic", "value": "on"}
        return client.post("/gradio_api/run/predict", json=body, auth=tuple(login.values())).json()

    config = client.get("/config").json()
    values = {one["id"]: one["props"].get("value") for one in config["components"]}
    named = [one["id"] for one in config["components"] if one["props"].get("label") in ("Model", "Checkpoint")]
    values |= dict.fromkeys(named, str(endless))
    events = {event["api_name"]: event for event in config["dependencies"] if event["backend_fn"]}
    assert events.keys() == {"adapt", "admit", "load_model", "choose", "check", "plan", "act"}
    for name in events.keys() - {"adapt", "admit"}:
        assert call(events[name], ADA)["error"] == "Only the operator may do that.", name
    assert str(endless) not in json.dumps(call(events["adapt"], ADA))
    assert (host.generation, host.reloading) == (generation, None)
    call(events["choose"], ROOT_LOGIN)
    eventually(lambda: host.engine.info.options.deterministic)


def test_a_failed_login_is_a_page_with_a_way_back(visit, url):
    visitor = visit(url, http_credentials=ADA)  # with which Playwright answers each of the browser's prompts
    assert visitor.page.goto(str(url.join("operator"))).status == 401
    visitor.page.locator(f"a[href='{PREFIX}/']").click()
    expect(visitor.box).to_be_visible()


def test_a_checkpoint_is_checked_repaired_and_loaded(operator, host, tiny_copy, tmp_path, picture):
    broken, mended = tiny_copy("smolvlm"), tmp_path / "mended"
    (broken / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"<b>x</b>": "gone.safetensors"}}))
    (broken / "processor_config.json").unlink()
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


def test_a_copy_that_is_being_written_is_followed_after_a_reload(operator, endless, tmp_path, monkeypatch):
    def prepare_when_told(plan, progress, cancel):
        progress("Writing the weights", 0.5)
        assert may_write.wait(60)
        return prepare(plan)

    page, prepare, may_write = operator.page, vergence_ckpt.prepare, threading.Event()
    monkeypatch.setattr(vergence_ckpt, "prepare", prepare_when_told)
    expect(news := check(operator, endless)).to_contain_text("can load")
    page.get_by_label("Folder for a repaired copy").fill(str(tmp_path / "copy"))
    operator.button("Show the plan").click()
    operator.button("Write the copy").click()
    expect(news).to_contain_text("Writing the weights")
    page.reload()
    expect(news.get_by_role("progressbar")).to_be_visible()
    expect(page.get_by_label("Folder for a repaired copy")).to_have_value(str(tmp_path / "copy"))
    may_write.set()
    expect(news).to_contain_text("The copy is in")
    expect(operator.button("Load this model", within="#checkpoints")).to_be_visible()


def test_a_chosen_dtype_outlasts_loading_a_model(operator, host):
    toggle(operator, "dtype", "bfloat16").click()
    expect(operator.page.locator("#engine-news")).to_contain_text("is ready")
    generation = host.generation
    operator.button("Load this model", within="#engine").click()
    eventually(lambda: host.generation > generation)
    assert (host.engine.info.dtype, host.engine.info.vision_dtype) == ("bfloat16", "float32")


def test_banners_and_buttons_follow_the_model_and_the_form(operator, host, tiny, endless):
    page, other = operator.page, str(tiny("gpt2"))
    operator.button("Load this model", within="#engine").click()
    expect(page.locator("#engine-news")).to_contain_text(f"{endless} is ready")
    expect(news := check(operator, other)).to_contain_text("can load")
    (load := operator.button("Load this model", within="#checkpoints")).click()
    expect(news).to_contain_text(f"{other} is ready")
    expect(page.locator("#side")).not_to_contain_text(f"{endless} is ready")
    expect(page.get_by_label("Model", exact=True)).to_have_value(other)
    page.get_by_role("textbox", name="Checkpoint").press("x")
    expect(load).to_be_hidden()
    expect(news).to_contain_text("The form has changed")


def test_any_exception_of_a_check_ends_in_a_message(operator, monkeypatch):
    expect(check(operator, "~models/x").locator(".bad")).to_be_visible()
    monkeypatch.setattr(vergence_ckpt, "check", lambda *_, **__: 1 / 0)
    expect(check(operator, "anything")).to_contain_text("ZeroDivisionError")


def test_a_text_only_model_takes_the_picture_controls_away(visitor, host, tiny):
    assert host.reload(model=str(tiny("gpt2"))).ended.wait(60)
    expect(visitor.preview).to_contain_text("This model takes text only")
    expect(visitor.button("Webcam")).to_be_hidden()
    expect(visitor.page.locator("#side").get_by_text("Most tokens for an image", exact=True)).to_be_hidden()
    visitor.page.locator("#conversation .example", has_text="A telescope").click()
    expect(visitor.footnotes).to_contain_text("first token after")


def test_the_api_waits_for_a_reload_which_can_be_cancelled(host, client, held):
    question = {"prompt": "Hello", "max_tokens": 1}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(client.post, "/v1/completions", json=question)
        eventually(lambda: host.engine.stats().waiting + host.engine.stats().running)
        cancelled = host.reload(dtype="bfloat16")
        eventually(lambda: client.get("/health").status_code == 503)
        host.cancel_reload()
        assert cancelled.ended.wait(60) and cancelled.failure == "The change was cancelled."
        assert client.get("/health").status_code == 200

        host.reload(dtype="bfloat16")
        eventually(lambda: host.paused)
        waiting = pool.submit(client.post, "/v1/completions", json=question)
        held.set()
        assert [one.result().status_code for one in (running, waiting)] == [200, 200]
    assert host.engine.info.dtype == "bfloat16"

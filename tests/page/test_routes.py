"""The page's routes and its reading of text, with no browser."""

import json
import os
import re
import shutil
import tempfile

import pytest
from starlette.testclient import TestClient

from support.requests import data_url, eventually, noise, png_declaring, saved
from support.visitors import PREFIX
from vergence import RequestError
from vergence_demo.host import Host
from vergence_demo.page.app import page_app
from vergence_demo.page.chat.markdown import to_html, with_fence_closed
from vergence_demo.page.controls import Numbers
from vergence_demo.site import Site

PICTURE = saved(noise(9, 9))


def upload(client, content=PICTURE, name="a.png"):
    return client.post("/page/files", params={"name": name}, content=content).json()


def test_only_ones_own_files_and_replies_can_be_reached(client, tap):
    def news(*topics):
        changed = client.post("/page/news", json={"tags": dict.fromkeys(topics, "")}).json()["changed"]
        return [changed[topic]["value"] for topic in topics]

    file = upload(client, name="a.html")
    response = client.get(f"/page/files/{file['id']}/a.html")
    assert (response.content, response.headers["content-type"]) == (PICTURE, "application/octet-stream")
    client.post("/page/replies/mine", json={"turns": [{"files": [file]}]})
    assert eventually(lambda: news("reply/mine")[0].get("reply", {}).get("facts"))

    client.cookies.clear()
    routes = (f"page/files/{file['id']}/a.png", f"page/thumbnails/{file['id']}", "page/scripts/app.py")
    assert {client.get(f"{prefix}/{route}").status_code for route in routes for prefix in ("", PREFIX, PREFIX * 2)} == {
        404
    }
    assert news("reply/mine", f"file/{file['id']}", "file/..", "checkpoints") == [None, False, False, ""]
    client.post("/page/replies/theirs", json={"turns": [{"files": [file]}]})
    assert eventually(lambda: news("reply/theirs")[0].get("refusal")) == "a.html is no longer on the server."
    assert client.post("/page/replies/path", json={"turns": [{"files": [file | {"id": "../x"}]}]}).status_code == 400


def test_gradios_own_file_routes_are_closed(client, tmp_path):
    (tmp_path / "private.png").write_bytes(PICTURE)
    for route in (f"file={tmp_path}/private.png", f"file/{tmp_path}/private.png", "upload", "queue/join", "proxy=x"):
        assert {client.request(method, f"/gradio_api/{route}").status_code for method in ("GET", "POST")} == {403}


def test_input_past_a_limit_is_refused_by_cause(client, monkeypatch):
    assert upload(client, png_declaring(50_000, 50_000))["refusal"].startswith("a.png declares")
    monkeypatch.setattr("vergence_demo.page.routes.MEDIA_BYTES", 2**20)
    assert upload(client, bytes(2**20 + 1))["refusal"] == "a.png is larger than the limit of 1.0 MiB."
    monkeypatch.setattr("vergence_demo.page.visitors._JSON_BYTES", 2**20)
    assert client.post("/page/markdown", json=[{"text": "a" * 2**20}]).status_code == 413


def test_an_upload_is_deleted_when_its_time_is_up_or_the_server_stops(host, monkeypatch, tmp_path):
    monkeypatch.setattr("vergence_demo.page.files._SWEEP_SECONDS", 0.01)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with page_app(Host(host.engine), Site()) as page, TestClient(page) as client:
        files = [upload(client, saved(noise(9, 9, seed))) for seed in range(2)]
        old, new = (next(tmp_path.rglob(file["id"])) for file in files)
        os.utime(old, (0, old.stat().st_mtime - 24 * 3600 - 1))
        os.utime(new, (0, new.stat().st_mtime - 23 * 3600))
        eventually(lambda: not old.exists())
        assert [client.get(f"/page/files/{file['id']}/a.png").status_code for file in files] == [404, 200]
    assert not new.exists()


def test_a_file_that_comes_again_is_kept_longer_and_disturbs_no_reader(host, monkeypatch, tmp_path):
    monkeypatch.setattr("vergence_demo.page.files._SWEEP_SECONDS", 0.01)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with page_app(Host(host.engine), Site()) as page, TestClient(page) as client:
        again, once = (next(tmp_path.rglob(upload(client, saved(noise(9, 9, seed)))["id"])) for seed in range(2))
        for path in (again, once):
            os.utime(path, (0, path.stat().st_mtime - 23 * 3600))
        before = again.stat()
        upload(client, again.read_bytes())
        assert (again.stat().st_ino, again.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
        monkeypatch.setattr("vergence_demo.page.files.KEPT_SECONDS", 22 * 3600)
        eventually(lambda: not once.exists())
        # A second expiry shows that a whole sweep has passed over the folder.
        os.utime(shutil.copy(again, once), (0, 0))
        eventually(lambda: not once.exists())
        assert again.exists()


def test_the_first_releases_export_is_imported(client):
    question = [
        {"type": "image_url", "image_url": {"url": url}} for url in (data_url(PICTURE), "https://example.invalid/a")
    ]
    body = {
        "metadata": {"format": "vergence-conversation", "version": "1"},
        **{
            "max_tokens": 9,
            "temperature": 0.5,
            "stop": "x",
            "mm_processor_kwargs": {"min_pixels": 784, "max_pixels": 7840},
        },
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [*question, {"type": "text", "text": "What?"}]},
            {"role": "assistant", "content": "Noise."},
        ],
    }
    read = client.post("/page/import?name=old.json", content=json.dumps(body).encode("utf-16")).json()
    (turn,) = read["turns"]
    assert (read["system"], turn["text"], turn["reply"]["text"]) == ("Be brief.", "What?", "Noise.")
    assert read["numbers"] == {"max_tokens": "9", "temperature": "0.5", "most_tokens": "10", "fewest_tokens": "1"}
    assert client.get(f"/page/files/{turn['files'][0]['id']}/a").content == PICTURE
    assert re.search("file 2 is an address.*no control for stop", " ".join(read["warnings"]))


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        *[("temperature", typed, 0.7) for typed in ("0.7", "0,7", " .7 ", "+0.70")],
        *[("temperature", typed, RequestError) for typed in ("5", "-1", "nan", "0,7,1", "1e400")],
        *[("max_tokens", typed, 1024) for typed in ("", "1,024", "1.024", "1 024")],
        *[("max_tokens", typed, RequestError) for typed in ("0", "1.5", "4097", "9" * 5000)],
        *[("seed", "-1", None), ("seed", "0", 0), ("seed", "-2", RequestError)],
        *[("most_tokens", "0", 1), ("most_tokens", "9999", 500), ("most_tokens", "many", RequestError)],
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_typed_number(host, name, typed, value):
    numbers = Numbers(host.engine, {name: typed})
    if value is RequestError:
        assert "must be a" in numbers.describe()[name]["problem"]
    else:
        assert numbers[name] == value


@pytest.mark.parametrize("text", ["007.", "1) a", "-", "#", "***", ">", "2**10**2", "[1]: a", "![a](b)", "$5 or $6"])
def test_markdown_drops_no_character_of_a_short_answer(text):
    assert re.sub("<[^>]*>", "", to_html(text)).replace("&gt;", ">").strip() == text


def test_a_formula_may_span_lines_that_look_like_a_list():
    assert to_html("So:\n$$\na\n+ b\n$$\n$$c$$ and $$d$$").count('class="formula display"') == 3
    assert "<li>" not in to_html("\\[\na\n- b\n\\]")


@pytest.mark.parametrize(("text", "added"), [("```\na\n```", ""), ("a", ""), ("~~~\n```", "\n~~~"), ("```py", "\n```")])
def test_only_an_open_fence_is_closed(text, added):
    assert with_fence_closed(text) == text + added

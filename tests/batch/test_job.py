"""The batch job from Python: its records, its inputs, and what a later run does with its files."""

import csv
import io
import json
import os
import resource
import threading

import pytest

from support import pdfs
from support.requests import ask, assert_no_block_lost, data_url, eventually, noise, saved
from vergence import Batch, Options, Record, RequestError, write_csv
from vergence.batch.cluster import placement
from vergence.batch.markdown import markdown_files, to_markdown

SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["a", "b", "c"]}, "paid": {"type": "boolean"}},
    "required": ["kind", "paid"],
    "additionalProperties": False,
}
ASKED = {"prompt": "What?", "max_tokens": 4}


@pytest.fixture(scope="module")
def engine(start, tiny):
    with start(tiny("qwen2_vl"), deterministic=True, max_batch_size=4, max_queue=4) as engine:
        yield engine


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for number in range(1, 13):
        noise(56, 56, number).save(folder / f"{number}.png")
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "records.jsonl"


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def run(engine, inputs, **keywords):
    """The ids that were read in this run, and the job's counts."""
    job = Batch(engine, inputs, **ASKED | keywords)
    ids = [record.id for record in job]
    return set(ids[job.progress.resumed :]), job.progress


def test_a_folder_as_people_have_them(engine, tmp_path, out):
    files = {
        "2.JPG": saved(noise(60, 60, 1), "JPEG"),
        "10.png": saved(noise(60, 60, 2)),
        "Überblick/扫描 #1": saved(noise(60, 60, 3)),
        os.fsdecode(b"caf\xe9.png"): saved(noise(60, 60, 4)),
        "report.pdf": pdfs.greys(10, 200),
        "empty.jpg": b"",
        "cut.png": saved(noise(60, 60))[:2000],
        "locked.pdf": pdfs.locked(),
        **dict.fromkeys(("notes.txt", "Thumbs.db", ".DS_Store", "._2.JPG", ".git/a.png"), b"no picture"),
    }
    for name, content in files.items():
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    os.mkfifo(tmp_path / "in/pipe")

    _, progress = run(engine, tmp_path / "in", out=out, ignore_eos=True)

    records = {line["id"]: line for line in lines(out)}
    assert list(records) == [
        *("2.JPG", "10.png", os.fsdecode(b"caf\xe9.png"), "cut.png", "empty.jpg", "locked.pdf"),
        *("report.pdf#page=1", "report.pdf#page=2", "Überblick/扫描 #1"),
    ]
    for name, cause in (("cut.png", "truncated"), ("empty.jpg", "is empty"), ("locked.pdf", "password")):
        assert cause in records.pop(name)["error"]
    for name, line in records.items():
        file, _, page = name.partition("#page=")
        part = {"type": "file", "file": files[file], "pages": page or None}
        messages = [{"role": "user", "content": [part, "What?"]}]
        reply = engine.chat(messages, max_tokens=4, temperature=0, ignore_eos=True)
        assert line == {
            **{"version": 1, "id": name, "text": reply.text, "json": None, "confidence": None},
            **{"finish_reason": "length", "image_tokens": reply.image_tokens, "notices": reply.notices, "error": None},
        }
    assert str(progress) == "9 items: 6 done, 3 failed, 6 cut off, 0 doubtful. Skipped 6 hidden or not media."
    assert engine.host_memory.used == 0


def test_ids_are_relative_to_the_common_parent(engine, folder, tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b/1.pdf").write_bytes(pdfs.greys(1, 2, 3))
    assert run(engine, folder / "1.png")[0] == {"1.png"}
    assert run(engine, [folder / "1.png", tmp_path / "b", tmp_path / "b/1.pdf"], pages="3-9")[0] == {
        "in/1.png",
        "b/1.pdf#page=3",
    }
    (record,) = Batch(engine, {"mine": tmp_path / "b/1.pdf"}, pages=2, **ASKED)
    assert (record.id, record.path, record.page) == ("mine#page=2", str(tmp_path / "b/1.pdf"), 2)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"prompt": None}, "no question"),
        ({"temperature": -1}, "temperature must be"),
        ({"prompt": "long " * 9000}, "no room for a reply"),
        ({"pages": "x"}, "Count from 1"),
        ({"reread_below": 0.5}, "needs a schema"),
        ({"reread_below": 80, "schema": SCHEMA}, "up to 1"),
        ({"reread_below": 0.5, "schema": SCHEMA, "max_pixels": 10**7}, "would show no more"),
        ({"concurrency": 0}, "at least 1"),
        ({"out": "table.CSV"}, "would hold JSONL"),
        ({"out": "-"}, "not a plain file"),
        ({"csv": "table.xlsx"}, "Name a .csv file"),
    ],
)
def test_a_mistake_in_the_job_is_refused_before_anything_is_written(engine, folder, out, keywords, cause):
    with pytest.raises(RequestError, match=cause):
        Batch(engine, folder, **ASKED | {"out": out} | keywords)
    assert not out.exists()


def test_a_run_that_ended_at_any_byte_is_completed_to_the_same_file(engine, folder, out):
    run(engine, folder, out=out, concurrency=1)
    journal = out.with_name("records.jsonl.job")
    whole, noted = out.read_bytes(), journal.read_bytes()
    line = whole.index(b"\n") + 1
    for records, entries in (
        *((whole[:size], noted) for size in (0, 5, line - 1, line, line + 30, len(whole) - 1)),
        *((whole, noted[:-size]) for size in (1, 150)),
        (whole[:line] + b"\0" * 99, noted),
        (whole + whole[:line], noted),
        (b"", noted[:9]),
    ):
        out.write_bytes(records)
        journal.write_bytes(entries)
        _, progress = run(engine, folder, out=out)
        assert (out.read_bytes(), progress.done) == (whole, 12)
        assert progress.resumed >= min(records.count(b"\n"), 10)


def test_a_full_disk_is_named_and_loses_nothing(engine, folder, out):
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limit[1]))
    try:
        with pytest.raises(RequestError, match="cannot be written: File too large"):
            run(engine, folder, out=out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert 0 < run(engine, folder, out=out)[1].resumed < 12 == len(lines(out))


def test_only_what_is_new_failed_or_changed_is_read_again(engine, folder, out):
    (folder / "mended.png").touch()
    (folder / "removed.png").touch()
    (folder / "a.pdf").write_bytes(pdfs.greys(1, 2, 3))
    noise(56, 56, 0).save(folder / "same.bmp")
    run(engine, folder, out=out)
    before = (folder / "same.bmp").stat()
    for seed, name in enumerate(("mended.png", "new.png", "same.bmp"), 50):
        noise(56, 56, seed).save(folder / name)
    os.utime(folder / "same.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))  # of the same size and time
    (folder / "a.pdf").write_bytes(pdfs.greys(4))
    (folder / "1.png").touch()
    (folder / "2.png").unlink()
    (folder / "removed.png").unlink()

    assert run(engine, folder, out=out)[0] == {"mended.png", "new.png", "same.bmp", "a.pdf#page=1"}
    others = ["a.pdf#page=1", "mended.png", "new.png", "same.bmp"]
    assert [line["id"] for line in lines(out)] == [*(f"{number}.png" for number in range(1, 13)), *others]


def test_a_higher_limit_reads_again_only_what_was_cut_off(engine, folder, out):
    lengths = {
        path.name: len(engine.chat(ask(path, "What?"), schema=SCHEMA, temperature=0).token_ids)
        for path in folder.iterdir()
    }
    _, progress = run(engine, folder, out=out, schema=SCHEMA, max_tokens=min(lengths.values()))
    assert 0 < progress.cut_off < 12
    assert not run(engine, folder, out=out, schema=SCHEMA, max_tokens=min(lengths.values()))[0]
    assert run(engine, folder, out=out, schema=SCHEMA, max_tokens=99)[0] == {
        name for name, length in lengths.items() if length > min(lengths.values())
    }


def test_another_job_on_the_same_output_is_refused_by_cause(engine, tiny, folder, out):
    with Batch(engine, folder, out=out, **ASKED) as first:
        with pytest.raises(RequestError, match="Another job is writing"):
            run(engine, folder, out=out)
        list(first)
    before = out.read_bytes()
    for other, keywords, cause in (
        (engine, {"prompt": "Who?"}, r'another prompt \("What\?"\)'),
        (engine, {"schema": SCHEMA}, "another schema"),
        (engine, {"max_pixels": 3136}, "another max_pixels"),
        (Options.parse(model=tiny("smolvlm")), {}, "another model"),
    ):
        with pytest.raises(RequestError, match=cause):
            run(other, folder, out=out, **keywords)
    assert out.read_bytes() == before
    assert run(engine.info.options, folder, out=out, start=None)[1].resumed == 12  # so no engine was started
    out.unlink()
    assert len(run(engine, folder, out=out, prompt="Who?")[0]) == 12


def test_no_file_but_its_own_is_overwritten(engine, folder, out, tmp_path):
    exports = {"csv": tmp_path / "table.csv", "markdown": tmp_path / "text"}
    out.write_text("mine")
    with pytest.raises(RequestError, match="not a job's own"):
        run(engine, folder, out=out)
    assert out.read_text() == "mine" and not out.with_name("records.jsonl.job").exists()
    out.unlink()
    run(engine, folder, out=out, **exports)
    noise(56, 56, 99).save(folder / "1.png")
    run(engine, folder, out=out, **exports)
    for file in (out, exports["csv"], exports["markdown"] / "1.md"):
        own = file.read_bytes()
        file.write_bytes(own + b"my correction")
        with pytest.raises(RequestError, match=file.name):
            run(engine, folder, out=out, **exports)
        assert file.read_bytes() == own + b"my correction"
        file.write_bytes(own)
    with pytest.raises(RequestError, match="where the records go"):
        run(engine, folder, out=out, csv=out)


def test_doubtful_items_alone_are_read_again(engine, tmp_path):
    for seed in range(6):
        noise(168, 168, seed).save(tmp_path / f"{seed}.png")
    noise(56, 56).save(tmp_path / "small.png")

    def records(**keywords):
        return {one.id: one for one in Batch(engine, tmp_path, prompt="What?", schema=SCHEMA, **keywords)}

    low, high = records(max_pixels=3136), records()
    below = sorted(low[f"{seed}.png"].least_confidence for seed in range(6))[3]
    both = records(max_pixels=3136, reread_below=below)
    assert sum(one.reread for one in both.values()) == 3
    for name, record in both.items():
        if record.reread:
            assert low[name].least_confidence < below and "read again with 36" in record.notices[-1]
            assert (record.json, record.confidence, record.image_tokens) == (high[name].json, high[name].confidence, 40)
        else:
            assert record == low[name]
    assert records(max_pixels=3136, reread_below=1)["small.png"] == low["small.png"]  # it has no more to show


def test_concurrency_leaves_room_for_others_and_stop_frees_all(engine, folder):
    job, records = Batch(engine, folder, prompt="What?", ignore_eos=True, concurrency=2), []
    (thread := threading.Thread(target=lambda: records.extend(job))).start()
    eventually(lambda: engine.stats().running == 2)
    assert engine.chat("Hello", max_tokens=2).token_ids
    assert (engine.stats().running, engine.stats().waiting) == (2, 0)
    job.stop()
    thread.join(20)
    assert not thread.is_alive() and not records
    assert_no_block_lost(engine)
    assert engine.host_memory.used == 0


def test_a_full_queue_is_waited_for(engine, folder):
    assert run(engine, folder, concurrency=12, max_tokens=40, ignore_eos=True)[1].done == 12


def test_requests_as_people_save_them(engine, tmp_path, out):
    messages = ask(data_url(noise(56, 56)), "What?")
    wrapped = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    bodies = {
        "plain": {"messages": messages, "max_completion_tokens": 5, "user": "me", "n": 1, "model": "gpt-4o"},
        "sampled": {"messages": messages, "temperature": 1.5, "seed": 7, "logprobs": True},
        "typed": {"messages": messages, "response_format": wrapped, "max_tokens": 99},
        "many": {"messages": messages, "n": 2},
        "odd": {"messages": messages, "lease": 1},
    }
    rows = [
        json.dumps({"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body})
        for name, body in bodies.items()
    ]
    rows += ["", "{oops", json.dumps({"custom_id": "vector", "url": "/v1/embeddings", "body": {}})]
    (file := tmp_path / "Requests.JSONL").write_text("\n".join(rows), "utf-8-sig", newline="\r\n")
    found = {record.id: record for record in Batch(engine, file, out=out, max_tokens=8)}
    assert found["plain"].text == engine.chat(messages, max_tokens=5, temperature=0).text
    assert "names 'gpt-4o'" in found["plain"].notices[0]
    sampled = engine.chat(messages, max_tokens=8, temperature=1.5, seed=7, logprobs=True)
    assert [one["logprob"] for one in found["sampled"].logprobs] == [one.logprob for one in sampled.logprobs]
    assert found["typed"].json == engine.chat(messages, schema=SCHEMA, temperature=0).parsed
    causes = {"many": "support n", "odd": "'lease'", "Requests.JSONL#line=7": "not JSON", "vector": "/v1/embeddings"}
    assert all(cause in found[name].error for name, cause in causes.items())
    assert list(map(Record.from_line, out.read_bytes().splitlines())) == [
        found[name] for name in dict.fromkeys([*bodies, *causes])
    ]

    file.write_text("\n".join([rows[0].replace("What?", "Who?"), *rows[1:3]]))
    assert run(engine, file, out=out, prompt=None, max_tokens=8)[0] == {"plain"}
    file.write_text("\n".join(rows[:2] * 2))
    with pytest.raises(RequestError, match=r"Line 3 .* repeats the custom_id 'plain'"):
        Batch(engine, file)
    with pytest.raises(RequestError, match="holds no batch request"):
        Batch(engine, out)


def test_the_csv_flattens_fields_and_keeps_formulas_text():
    first = {"id": "=1+1", "items": [{"price": -2.5}], "note": "-3.50", "a/b": True}
    second = {"id": 'é, "x"\ny', "items": [{"price": 1}, {"price": 2}], "note": " @SUM(A1)", "a/b": None}
    records = [
        Record("+a.png", "", first, {"/id": 0.12345, "/note": 1}, "stop"),
        Record("b", "", second),
        Record("c", error="Bad."),
    ]
    write_csv(iter(records), file := io.BytesIO())
    assert file.getvalue().startswith(b"\xef\xbb\xbfid,")
    assert list(csv.reader(io.StringIO(file.getvalue().decode("utf-8-sig"), newline=""))) == [
        ["id", "json.id", "items.0.price", "items.1.price", "note", "a/b", "confidence", "finish_reason", "error"],
        ["'+a.png", "'=1+1", "-2.5", "", "-3.50", "true", "0.123", "stop", ""],
        ["b", 'é, "x"\ny', "1", "2", "' @SUM(A1)", "", "", "", ""],
        ["c", "", "", "", "", "", "", "", "Bad."],
    ]


def test_each_document_gets_one_markdown_file_inside_the_folder(tmp_path):
    ids = ["a.pdf#page=1", "a.pdf#page=2", "A.png", "sub/b.pdf#page=1", "../../up", "/root", "x" * 999]
    files = {str(path.resolve().relative_to(tmp_path)): some for path, some in markdown_files(ids, tmp_path).items()}
    assert list(files)[:3] == ["a.pdf.md", "A.png.md", "sub/b.md"] and len(files) == 6
    assert files["a.pdf.md"] == ids[:2] and max(map(len, files)) < 255
    pages = [Record(ids[0], " One", finish_reason="length"), Record(ids[1], error="Bad.")]
    assert to_markdown(pages) == b"One\n\n<!-- Page 1 was cut off here. -->\n\n<!-- Page 2 was not read. Bad. -->\n"


def test_doctags_become_markdown():
    pytest.importorskip("docling_core")
    box = "<loc_1><loc_1><loc_99><loc_9>"
    tags = f"<doctag><section_header_level_1>{box}Costs</section_header_level_1>\n<text>{box}They rose.</text></doctag>"
    assert to_markdown([Record("a", tags)]) == b"## Costs\n\nThey rose.\n"


def test_a_cluster_gets_an_engine_for_each_tp_gpus_of_a_node():
    nodes = [{"CPU": 4}, {"CPU": 64, "GPU": 8}, {"CPU": 12, "GPU": 3}]
    assert placement(nodes, Options(tp=2)) == (5, 12, 2)
    assert placement(nodes, Options(device="cpu")) == (3, 4, 0)

"""`vergence tune`: its scores, its files, and its advice."""

import json
import shutil

import pytest

from support.checkpoints import rewrite
from support.requests import noise
from vergence import Engine, Options, Record, RequestError, tune, write_csv
from vergence.tuning import scoring
from vergence.tuning.expected import read_expected

VALUES = {"a.png": {"shop": "Café, Ltd", "total": "12.50"}, "in/b.png": {"shop": "=1+1"}}
SCHEMA = {"type": "object", "properties": {"n": {"type": "string", "pattern": "^[0-9]{6}$"}}, "required": ["n"]}
SCHEMA["additionalProperties"] = False


@pytest.fixture
def pictures(tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    for number in range(8):
        noise(200, 150, number).save(folder / f"{number}.png")
    return folder


@pytest.mark.parametrize(
    "text",
    [
        'id,shop,total\na.png,"Café, Ltd",12.50\nin/b.png,\'=1+1,\n',
        "\ufeffID;shop;total;\r\n\r\na.png;Café, Ltd; 12.50;\r\nin\\b.png ;=1+1;;\r\n;;;\r\n",
        "sep=;\nReceipts of May\n\nid;shop;total\na.png;Café, Ltd;12.50\nin/b.png;=1+1",
        '"id"\t"shop"\t"total"\na.png\tCafé, Ltd\t12.50\nin/b.png\t=1+1',
        '{"id": "a.png", "shop": "Café, Ltd", "total": "12.50"}\r\n\n{"id": "in/b.png", "json": {"shop": "=1+1"}}',
    ],
)
def test_expected_values_are_read_as_people_save_them(tmp_path, text):
    (file := tmp_path / "expected").write_bytes(text.encode())
    assert read_expected(file) == VALUES


def test_a_batch_jobs_table_serves_as_it_is(tmp_path):
    write_csv([Record(name, json=values, finish_reason="stop") for name, values in VALUES.items()], tmp_path / "t.csv")
    assert read_expected(tmp_path / "t.csv") == VALUES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,shop\na,Café".encode("cp1252"), "CSV UTF-8"),
        (b"file,total\na,1", "no column `id`"),
        (b"id,total\na,12,50", "more cells in its line 2"),
        (b"id,total\na,1\na,2", "other values in its line 3"),
        (b'id,total\na,"1\nb,2', "no sound table"),
        (b"id,total\n", "no values"),
        (b"id,total\na,#DIV/0!", "a spreadsheet's error"),
        (b'{"id": "a", "n": 1}\n{"id": ', "not JSON in its line 2"),
    ],
)
def test_an_unsound_file_is_refused_by_cause(tmp_path, content, cause):
    (file := tmp_path / "expected").write_bytes(content)
    with pytest.raises(RequestError, match=cause):
        read_expected(file)


@pytest.mark.parametrize(
    ("reply", "value", "right"),
    [
        ("The number written is 480913.", "480913", True),
        ("It is 4809131.", "480913", False),
        ("Total: 12.50 EUR", "12,5", True),
        ("Total: 112.5", "12.5", False),
        ("1,200 items", "1.2", False),
        ("A black CAT.", "cat", True),
        ("A category.", "cat", False),
        ("这是发票号码。", "发票", True),
    ],
)
def test_a_reply_that_holds_the_value_is_right(reply, value, right):
    assert scoring.against_values(Record("", reply), {"text": value}, by_field=False) == right


@pytest.mark.parametrize("saved", ["1,033.20", "1.033,20", "1\xa0033,2", "1'033.2", "1.0332E+03"])
def test_a_number_is_the_same_however_a_spreadsheet_writes_it(saved):
    for total, score in ((1033.2, 1), (1.0332, 0), (103320, 0)):
        record = Record("a", text=f"It is {total}.", json={"total": total})
        assert [scoring.against_values(record, {"total": saved}, by_field) for by_field in (True, False)] == [score] * 2


def test_fields_are_scored_one_by_one_and_chance_by_a_sign_test():
    record = Record("", json={"code": "007", "paid": True, "items": [{"price": 2.5}]})
    expected = {"code": "7", "paid": "TRUE", "items.0.price": "2,50", "items.1.price": "1"}
    assert scoring.against_values(record, expected, by_field=True) == 0.75
    assert scoring.odds_of_chance([0] * 5 + [1] * 9, [1] * 14) == 1 / 32
    assert scoring.odds_of_chance([0, 0, 0, 1], [1, 1, 1, 0]) == 5 / 16


def test_a_near_tie_is_one_where_the_baseline_nearly_chose_alike():
    def reply(token, margin):
        top = [{"token": "a", "logprob": -0.7}, {"token": "b", "logprob": -0.7 - margin}]
        return Record("", token, logprobs=[{"token": token, "logprob": -0.7, "top_logprobs": top}])

    ties = [
        scoring.is_near_tie(reply(token, 0), reply("a", margin)) for token, margin in (("b", 0.01), ("b", 2), ("c", 0))
    ]
    assert ties == [True, False, False]


def test_a_damaged_fine_tune_is_worse_and_a_copy_is_not(vergence, tiny, tiny_copy, pictures, tmp_path):
    copy, damaged = shutil.copytree(tiny("qwen2_vl"), tmp_path / "copy"), tiny_copy("qwen2_vl")
    rewrite(damaged, lambda tensors: {name: t.flip(0) if "down_proj" in name else t for name, t in tensors.items()})
    usual = ["tune", pictures, "--prompt", "What?", "--model", tiny("qwen2_vl"), "--max-tokens", 4]
    usual += ["--save", saved := tmp_path / "tuned.json"]
    status, out, _ = vergence(*usual, "--try", f"model={copy}")
    assert status == 0 and "| same |" in out and "rewording counts" in out
    status, out, said = vergence(*usual, "--try", f"model={copy},{damaged}", "--json")
    assert said.count("Model: ") == 1  # the other two were resumed
    assert status == 1 and (found := json.loads(out)) == json.loads(saved.read_text())
    assert [(row["verdict"], len(row["changed"])) for row in found["settings"]] == [("same", 0), ("worse", 8)]
    assert found["baseline"]["seconds"] > 0 and found["recommended"]["options"]["model"] != str(damaged)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "Say what to try"),
        (["--try", "tp=2"], "cannot be tried"),
        (["--try", "dtype=float8"], "float8"),
        (["--try", "max-pixels=many"], "whole number"),
        (["--try", "dtype=auto"], "0 settings"),
        (["--try", "dtype=float16", "--keep", "98"], "up to 1"),
        (["--try", "dtype=float16", "--expected", "other.csv"], "No id in the expected file"),
        (["--try", "dtype=float16", "--save", "other.csv"], "no earlier result"),
    ],
)
def test_a_wrong_request_is_refused_before_anything_loads(vergence, pictures, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.csv").write_text("id,n\nx.png,1\n")
    status, _, said = vergence("tune", pictures, "--prompt", "What?", "--model", "nowhere", *flags)
    assert status == 2 and cause in said


def test_values_are_scored_by_field_and_a_misspelt_column_is_refused(tiny, pictures, tmp_path):
    options, file = Options(model=str(tiny("qwen2_vl")), gpu_memory="4GiB"), tmp_path / "expected.csv"
    asked = {
        "prompt": "?",
        "schema": SCHEMA,
        "tries": {"max_pixels": [3136]},
        "expected": file,
        "runs": tmp_path / "runs",
    }
    with Engine.from_options(options) as engine:
        first = engine.chat(
            [{"role": "user", "content": [{"type": "image", "image": pictures / "0.png"}, "?"]}],
            schema=SCHEMA,
            temperature=0,
        )
    file.write_text(f"id,n\n0.png,{first.parsed['n']}\n1.png,1000000\nx.png,1\n")
    found = tune(options, pictures, **asked)
    assert found.baseline.score == 0.5 and found.settings[0].image_tokens < found.baseline.image_tokens
    assert "6 items have no expected value" in str(found) and "'x.png'" in str(found)
    file.write_text("id,number\n0.png,1\n")
    with pytest.raises(RequestError, match=r"'number' is no field of the answers\. These are: n"):
        tune(options, pictures, **asked)

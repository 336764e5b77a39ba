"""`vergence batch`, as users type it."""

import csv
import json
import signal
import subprocess
import sys

import pytest

from support.requests import ROOT, eventually, noise

EXAMPLES = ROOT / "assets" / "examples"
WITHOUT_THE_WEB = """
import sys
sys.modules |= dict.fromkeys(["gradio", "fastapi", "pillow_heif", "soundfile", "av"])
from vergence_demo.cli import main
main()
"""


def test_the_example_gives_records_a_table_and_a_summary(vergence, tiny, tmp_path):
    out, table = tmp_path / "new" / "out.jsonl", tmp_path / "out.csv"
    command = ("batch", EXAMPLES / "receipts", "--prompt", "Read it.", "--schema", EXAMPLES / "receipt.schema.json")
    flags = ("--out", out, "--csv", table, "--model", tiny("qwen2_vl"), "--max-pixels", 3136)
    status, printed, _ = vergence(*command, *flags, "--reread-below", 0.9, "--reread-pixels", 12_544)
    assert (status, printed) == (0, "4 items: 4 done, 0 failed, 0 cut off, 4 doubtful, 4 read again.\n")
    records = [json.loads(line) for line in out.read_text().splitlines()]
    assert all(record["reread"] and 4 < record["image_tokens"] <= 4 + 16 for record in records)
    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert [(row["id"], row["total"]) for row in rows] == [(one["id"], one["json"]["total"]) for one in records]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere", "--prompt", "?"], "no file or folder 'nowhere'"),
        ([ROOT / "tools", "--prompt", "?"], "no media"),
        ([EXAMPLES], "no question"),
        ([EXAMPLES, "--prompt", "?", "--schema", ROOT / "README.md"], "is not JSON"),
        ([EXAMPLES, "--prompt", "?", "--csv", ROOT / "README.md"], "not as this job wrote it"),
        ([EXAMPLES, "--prompt", "?", "--reread-pixels", 9], "needs --reread-below"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(vergence, tiny, tmp_path, arguments, cause):
    status, out, err = vergence("batch", *arguments, "--out", tmp_path / "out.jsonl", "--model", tiny("qwen2_vl"))
    assert (status, out, len(err.splitlines())) == (2, "", 1), err
    assert cause in err


@pytest.mark.slow
def test_ctrl_c_keeps_what_was_done_and_no_web_library_is_needed(vergence, tiny, tmp_path):
    for seed in range(40):
        noise(56, 56, seed).save(tmp_path / f"{seed}.png")
    (tmp_path / "broken.png").touch()
    flags = ("--model", tiny("qwen2_vl"), "--deterministic", "--max-tokens", 100, "--concurrency", 2)
    command = ["batch", tmp_path, "--prompt", "What?", *flags, "--out"]
    out, unbroken = tmp_path / "out.jsonl", tmp_path / "unbroken.jsonl"
    # Under a shell's `&`, every descendant starts with SIGINT ignored.
    hears_ctrl_c = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with subprocess.Popen(
        [sys.executable, "-c", hears_ctrl_c + WITHOUT_THE_WEB, *map(str, command), out], stderr=subprocess.PIPE
    ) as job:
        eventually(lambda: job.poll() is not None or (out.exists() and out.stat().st_size), 300)
        job.send_signal(signal.SIGINT)
        said = job.communicate(timeout=60)[1].decode()
    assert job.returncode == 130 and "Run the same command to go on" in said, said
    status, printed, _ = vergence(*command, out)
    assert status == 1 and "40 done, 1 failed" in printed and "from an earlier run" in printed
    vergence(*command, unbroken)
    assert out.read_bytes() == unbroken.read_bytes()

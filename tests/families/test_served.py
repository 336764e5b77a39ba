"""A published checkpoint, served by the command that its users know from other engines."""

import openai
import pytest

from support import oracles
from support.requests import data_url
from support.servers import app


@pytest.mark.slow
def test_minicpm_v_2_as_published_answers_about_an_image_on_four_ranks(oracle):
    folder, case = oracle("minicpm-v-2"), oracles.cases("minicpm-v-2")["small_image"]
    assert not (folder / "preprocessor_config.json").exists()
    content = [
        {"type": "image_url", "image_url": {"url": data_url(part["image"].read_bytes())}} if "image" in part else part
        for part in case.messages[0]["content"]
    ]
    flags = ("--served-model-name", "MiniCPM-V-2", "--dtype=auto", "--tensor-parallel-size", 4, "--trust-remote-code")
    with app("--model", folder, *flags) as server:
        reply = openai.OpenAI(base_url=f"{server.url()}/v1", api_key="unused").chat.completions.create(
            model="MiniCPM-V-2",
            messages=[{"role": "user", "content": content}],
            temperature=0,
            max_tokens=len(case.greedy),
            extra_body={"return_token_ids": True, "repetition_penalty": 1},
        )
    assert (reply.prompt_token_ids, reply.choices[0].token_ids) == (case.prompt, case.greedy)
    assert "4 ranks" in server.output and "taken from config.json" in server.output

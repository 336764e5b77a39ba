"""A model for which transformers has no class: its own code is the reference."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import save_file

from support import remote_model
from support.requests import ask, noise
from support.tiny import tokenizer
from vergence.comparison.reference_process import REFERENCE

pytestmark = pytest.mark.slow
MARKS = [f"<{slash}{name}>" for name in ("image", "slice", "image_id") for slash in ("", "/")]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
CONFIG = {
    **{"model_type": "minicpmv", "version": 2.6, "vocab_size": 280, "num_key_value_heads": 2, **SIZES},
    **{"max_position_embeddings": 512, "query_num": remote_model.QUERIES, "drop_vision_last_layer": False},
    "slice_config": {"scale_resolution": 56, "max_slice_nums": 1},
    "vision_config": SIZES | {"hidden_size": 32, "image_size": 56, "patch_size": 14},
    "auto_map": {"AutoConfig": "remote_model.Config", "AutoModel": "remote_model.Model"},
}
MESSAGES = ask(noise(90, 90), "and", noise(40, 40, 1), "differ how?")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    shutil.copy(remote_model.__file__, folder)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    words = tokenizer(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<unk>", *MARKS], chat_template=TEMPLATE)
    words.save_pretrained(folder)
    torch.manual_seed(0)
    weights = {
        name: torch.randn(weight.shape) * (0.3 if weight.ndim == 1 else 1.5 * weight[0].numel() ** -0.5)
        for name, weight in remote_model.Model(remote_model.Config(**CONFIG)).state_dict().items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module", autouse=True)
def one_reference_process():
    """It would end after each job, so that no checkpoint's code stays loaded. Here that is always the same."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(REFERENCE, "_stop", lambda: None)
        yield
    REFERENCE._stop()


@pytest.mark.parametrize(("dtype", "tp"), [("float32", 1), ("bfloat16", 2)])
def test_it_agrees_and_its_beams_are_named(start, folder, dtype, tp):
    with start(folder, dtype=dtype, tp=tp, trust_remote_code=True) as engine:
        comparison = engine.compare(MESSAGES, max_tokens=8, reference_python=sys.executable)
    assert comparison.first_stage is None, comparison.summary
    assert comparison.verdict == "identical" or dtype != "float32"
    assert {"pixels", "vision.1", "projector", "decoder.1"} < {stage.name for stage in comparison.stages}
    assert "num_beams = 3" in " ".join(comparison.defaults)


def test_a_fault_in_the_resampler_is_placed(start, folder):
    with start(folder, trust_remote_code=True) as engine:
        connector = engine._loop.executor.worker.encoder.tower.connector
        connector.out_norm = connector.out_norm._replace(centered=False)
        comparison = engine.compare(MESSAGES, max_tokens=2)
    assert (comparison.verdict, comparison.first_stage) == ("mismatch", "projector")


def test_its_code_needs_leave_to_run(vergence, folder):
    status, _, said = vergence("compare", "--model", folder, "--prompt", "Hello")
    assert status == 2
    assert all(words in said for words in ("No verdict", "--trust-remote-code", "transformers==4.40.0"))

"""A merged adapter is set against PEFT's own merge."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.checkpoints import as_editors_save, in_transformers, logits_of, tensors_of
from support.conversations import Prompts, ids_in_transformers
from support.requests import ask, noise
from support.tiny import QWEN_TEMPLATE, add_tokens, edit_json
from vergence import SetupError
from vergence_ckpt import check, plan, prepare, values

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, on the unusual targets below


def trained(folder, place, dtype=torch.float32, pickled=False, **settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(in_transformers(folder).to(dtype), peft.LoraConfig(r=4, lora_alpha=6, **settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(place, safe_serialization=not pickled)
    return model.eval()


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(values, "_CHUNK", 10_000)


ADAPTERS = {
    "every linear layer, the tower's too": ("qwen2_vl", {"target_modules": "all-linear"}),
    "a convolution and both embeddings": ("qwen2_vl", {"target_modules": ["proj", "embed_tokens", "lm_head"]}),
    "patterns and rsLoRA": (
        "qwen2_vl",
        {"target_modules": ["q_proj", "qkv", "fc1"], "use_rslora": True}
        | {"rank_pattern": {"qkv": 2}, "alpha_pattern": {"language_model.layers.1.self_attn.q_proj": 20, "fc1": 1}},
    ),
    "saved modules and biases": (
        "qwen2_vl",
        {"target_modules": ["v_proj"], "modules_to_save": ["merger", "lm_head"], "bias": "all", "pickled": True},
    ),
    "a bias on B": ("qwen2_vl", {"target_modules": ["k_proj", "qkv"], "lora_bias": True}),
    "DoRA": ("smolvlm", {"target_modules": ["q_proj", "down_proj", "patch_embedding"], "use_dora": True}),
    "transposed": ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
    "transposed DoRA": ("gpt2", {"target_modules": ["c_fc", "c_proj"], "use_dora": True}),
    "delta nets, and fused experts": (
        "qwen3_5_moe",
        {"target_modules": "all-linear", "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
    "one stack of experts, and the router": (
        "qwen3_vl_moe",
        {"target_modules": [], "target_parameters": ["experts.down_proj", "gate.weight"], "use_rslora": True},
    ),
    "experts stored one by one": ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj", "gate"]}),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_merged_adapter_equals_pefts(tiny, tmp_path, kind):
    (family, settings), adapter, out = ADAPTERS[kind], tmp_path / "adapter", tmp_path / "out"
    theirs = trained(tiny(family), adapter, **settings).merge_and_unload()
    as_editors_save(adapter)
    prepare(plan(str(tiny(family)), out, lora=adapter))
    torch.testing.assert_close(in_transformers(out).state_dict(), theirs.state_dict(), atol=1e-6, rtol=1e-6)
    assert (logits_of(out) - logits_of(out, theirs)).abs().max() < 1e-4
    assert (logits_of(out) - logits_of(tiny(family))).abs().max() > 0.05


def test_in_bfloat16_the_sum_is_rounded_once_as_in_peft(tiny, tmp_path):
    prepare(plan(str(tiny("qwen2_vl")), base := tmp_path / "base", dtype="bfloat16"))
    theirs = trained(base, tmp_path / "adapter", torch.bfloat16, target_modules="all-linear").merge_and_unload()
    theirs.save_pretrained(tmp_path / "theirs")
    prepare(plan(str(base), tmp_path / "out", lora=tmp_path / "adapter"))
    ours, theirs = tensors_of(tmp_path / "out"), tensors_of(tmp_path / "theirs")
    torch.testing.assert_close(ours, theirs, atol=0, rtol=2**-7)
    assert sum((ours[name] != theirs[name]).sum() for name in ours) < 20  # float32 sums that fall on a tie


@pytest.mark.parametrize("settings", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head"]}])
def test_an_adapter_on_a_tied_head_leaves_the_embedding_as_it_was_in_training(tiny, tmp_path, settings):
    adapted = trained(tiny("gpt2"), tmp_path / "adapter", **{"target_modules": ["c_fc"]} | settings)
    prepare(plan(str(tiny("gpt2")), out := tmp_path / "out", lora=tmp_path / "adapter"))
    assert (logits_of(out) - logits_of(out, adapted)).abs().max() < 1e-4
    assert tensors_of(out)["wte.weight"].equal(tensors_of(tiny("gpt2"))["transformer.wte.weight"])
    assert all(finding.level == "note" for finding in check(str(out)).findings)


def test_an_adapter_that_cannot_be_merged_whole_is_refused(tiny, tmp_path):
    trained(tiny("qwen2_vl"), adapter := tmp_path / "adapter", target_modules=["q_proj"])
    config, weights = adapter / "adapter_config.json", adapter / "adapter_model.safetensors"
    tensors, settings = load_file(weights), config.read_text()

    def refused(cause, model="qwen2_vl"):
        with pytest.raises(SetupError, match=cause):
            plan(str(tiny(model)), tmp_path / "out", lora=adapter)
        config.write_text(settings)

    refused("does not fit: it changes .*q_proj", model="gpt2")
    for change in ({"peft_type": "IA3"}, {"init_lora_weights": "pissa"}, {"layer_replication": [[0, 1]]}):
        edit_json(config, **change)
        refused(*change)
    save_file(dict(list(tensors.items())[1:]), weights)
    refused("only some of its tensors")
    save_file({name: tensor[:3].clone() for name, tensor in tensors.items()}, weights)
    refused("does not fit: .* does not give")


def in_the_older_layout(folder):
    """The image settings and the template in JSON files of their own, which win over the newer ones."""
    settings = json.loads((folder / "processor_config.json").read_text())
    (folder / "processor_config.json").unlink()
    for section, file in (("image_processor", "preprocessor"), ("video_processor", "video_preprocessor")):
        (folder / f"{file}_config.json").write_text(json.dumps(settings[section]))
    template = folder / "chat_template.jinja"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()


@pytest.mark.parametrize("older", [None, "base", "adapter"])
def test_the_copy_gives_the_prompt_of_training(tiny, tiny_copy, tmp_path, older):
    base, adapter, out = tiny_copy("qwen2_vl"), tmp_path / "adapter", tmp_path / "out"
    trained(base, adapter, target_modules=["q_proj"])
    processor = transformers.AutoProcessor.from_pretrained(base)
    processor.tokenizer.add_tokens(["<cat>"], special_tokens=True)
    processor.chat_template, processor.image_processor.size["longest_edge"] = "Tuned. " + QWEN_TEMPLATE, 6272
    processor.save_pretrained(adapter)
    if older:
        in_the_older_layout({"base": base, "adapter": adapter}[older])
    prepare(planned := plan(str(base), out, lora=adapter))
    messages = ask(noise(300, 200), "A <cat>?")
    expected = ids_in_transformers(processor, messages)
    assert Prompts(out)(messages).token_ids == expected != Prompts(tiny("qwen2_vl"))(messages).token_ids
    assert ids_in_transformers(transformers.AutoProcessor.from_pretrained(out), messages) == expected
    assert "tokenizer.json" in str(planned)


def test_a_tokenizer_saved_alone_does_not_bring_a_text_template_and_an_overlay_wins(tiny_copy, tmp_path):
    base, adapter, overlay = tiny_copy("qwen2_vl"), tmp_path / "adapter", tmp_path / "overlay"
    trained(base, adapter, target_modules=["q_proj"])
    in_the_older_layout(base)
    edit_json(base / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(adapter)
    overlay.mkdir()
    shutil.copy(base / "tokenizer.json", overlay)
    add_tokens(adapter, ["<cat>"], special=True)
    add_tokens(overlay, ["<dog>"], special=True)
    prepare(plan(str(base), out := tmp_path / "out", lora=adapter, overlay=overlay))
    tokenizer = Prompts(out).tokenizer
    assert (tokenizer.template.source, "<dog>" in tokenizer.special) == (QWEN_TEMPLATE, True)

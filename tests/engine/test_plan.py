"""What start-up decides for published shapes on common hardware. No weight is loaded, and no GPU is needed."""

import functools
import json
import shutil

import pytest

from support.tiny import edit_json
from vergence import Options, SetupError
from vergence.limits import GIB, MIB
from vergence.runtime.protocol import Hardware
from vergence.startup import decide, open_model

ALL_DTYPES = ["float32", "float16", "bfloat16"]
CONTEXT_BYTES = 500 * MIB  # what CUDA itself takes


def gpu(name, gib, dtypes=ALL_DTYPES, why_not_triton=None):
    return Hardware(name, int(gib * GIB), int(gib * GIB) - CONTEXT_BYTES, dtypes, 1, why_not_triton=why_not_triton)


def cpu(gib, dtypes=("float32",), sharers=1):
    return Hardware("CPU", gib * GIB, gib * GIB, list(dtypes), sharers, None)


T4 = gpu("T4", 14.6, ["float32", "float16"], "our Triton kernels need a GPU of compute capability 8.0 or newer")
RTX_4090, H100 = gpu("RTX 4090", 23.5), gpu("H100", 79.2)
CARDS = [gpu("RTX 4060", 7.6), gpu("RTX 3060", 11.6), T4, gpu("RTX 4080", 15.6), RTX_4090, gpu("A100", 39.4), H100]
# The least context that each of those cards must give, in thousands of tokens. With 0, it may refuse the model.
CONTEXTS = {
    "qwen2-vl-2b": (12, 32, 32, 32, 32, 32, 32),
    "qwen2-vl-2b-awq": (32, 32, 32, 32, 32, 32, 32),
    "qwen2-vl-7b": (0, 0, 0, 0, 24, 32, 32),
    "qwen2.5-vl-3b": (0, 16, 12, 80, 128, 128, 128),
    "qwen3-vl-2b": (4, 24, 40, 50, 100, 200, 262),
    "qwen3-vl-4b": (0, 0, 6, 16, 50, 128, 262),
    "resaved-qwen3-vl-8b": (0, 0, 0, 0, 6, 80, 262),
    "minicpm-v-2": (0, 4, 4, 4, 4, 4, 4),
    "minicpm-v-2.6": (0, 0, 0, 0, 32, 32, 32),
    "internvl2-8b": (0, 0, 0, 0, 20, 32, 32),
    "vita-1.5": (0, 0, 0, 0, 32, 32, 32),
}


@pytest.fixture(scope="module")
def plan(skeleton, tmp_path_factory):
    def qwen3_vl_4b():
        """The 2B's files with the 4B's sizes."""
        folder = shutil.copytree(skeleton("qwen3-vl-2b"), tmp_path_factory.mktemp("4b") / "model")
        config = json.loads((folder / "config.json").read_text())
        text = {"hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32, "num_hidden_layers": 36}
        vision = config["vision_config"] | {"out_hidden_size": 2560}
        edit_json(folder / "config.json", text_config=config["text_config"] | text, vision_config=vision)
        return folder

    @functools.cache
    def opened(name):
        folder = qwen3_vl_4b() if name == "qwen3-vl-4b" else skeleton(name)
        return open_model(Options.parse(model=folder, random_weights=True), "cuda")

    def decided(name, device, **given):
        options = Options.parse(random_weights=True, **given)
        return decide(options, *opened(name), "cpu" if device.name == "CPU" else "cuda", [device] * options.tp)

    return decided


def assert_consistent(decisions):
    memory = decisions.memory
    assert memory.used <= memory.budget
    assert memory.image_tokens < memory.max_length <= memory.capacity.most_blocks * memory.capacity.block_size
    assert memory.capacity.encoder_rows > 0


@pytest.mark.parametrize("name", CONTEXTS)
def test_common_cards_against_every_published_shape(plan, name):
    roomy = plan(name, gpu("vast", 1000)).memory
    for card, thousands in zip(CARDS, CONTEXTS[name], strict=True):
        try:
            decisions = plan(name, card)
        except SetupError as refusal:
            assert not thousands and "needs at least" in str(refusal), card.name
            assert roomy.weights + 2 * GIB > 0.9 * card.free_bytes, "only its weights should rule a model out"
            continue
        assert_consistent(decisions)
        length = decisions.memory.max_length
        assert length >= 1000 * thousands, card.name
        said = any(note.startswith(f"The context is {length:,} tokens") for note in decisions.notes)
        assert said == (length < roomy.max_length)


def test_more_memory_never_gives_a_smaller_image_and_the_context_takes_what_is_left(plan):
    largest = []
    for budget in (5.6, 6, 6.5, 7, 8, 12, 24, 70):
        assert_consistent(decisions := plan("qwen3-vl-2b", H100, gpu_memory=f"{budget}GiB"))
        memory = decisions.memory
        assert memory.image_tokens <= memory.capacity.encoder_rows
        assert memory.max_length == 262_144 or memory.budget - memory.used < 16 * MIB
        largest.append(memory.image_tokens)
    assert largest == sorted(largest)
    assert largest[0] < largest[-3] == 16384


def test_the_plan_counts_the_published_weights(plan):
    memory = plan("qwen2-vl-2b", H100, gpu_memory="8GiB").memory
    assert (memory.weights, memory.image_tokens) == (2 * 2_208_985_600, 16384)


def test_a_context_that_was_asked_for_is_never_shortened(plan):
    assert plan("qwen3-vl-2b", CARDS[0], max_model_len=8000).memory.max_length == 8000
    with pytest.raises(SetupError, match="a lower --max-model-len"):
        plan("qwen3-vl-2b", CARDS[0], max_model_len=100_000)


def test_a_model_that_cannot_fit_is_refused_with_remedies_that_work(plan):
    with pytest.raises(SetupError, match=r"needs at least.*--dtype bfloat16; a higher --tp"):
        plan("qwen2-vl-7b", RTX_4090, dtype="float32")
    assert plan("qwen2-vl-7b", RTX_4090, dtype="bfloat16").memory.image_tokens == 16384
    assert_consistent(plan("qwen2-vl-7b", RTX_4090, dtype="float32", tp=2))
    with pytest.raises(SetupError, match="Try --quantization int8, with which it fits; --dtype float16; a higher --tp"):
        plan("qwen2.5-vl-3b", T4, dtype="float32")


@pytest.mark.parametrize(("device", "expected"), [(cpu(32), "float32"), (T4, "float16")])
def test_auto_gives_way_where_the_hardware_lacks_the_type(plan, device, expected):
    decisions = plan("qwen2-vl-2b", device)
    assert decisions.setup.dtype == decisions.setup.vision_dtype == expected
    assert f"The checkpoint is bfloat16, which this {device.name} lacks; running in {expected}." in decisions.notes


@pytest.mark.parametrize(
    ("card", "options", "dtypes", "note"),
    [
        (T4, {}, ("float16", "float32"), "so it runs in float32."),
        (T4, {"dtype": "float16"}, ("float16", "float16"), "try --vision-dtype float32."),
        (H100, {"dtype": "float16", "vision_dtype": "auto"}, ("float16", "bfloat16"), None),
        (H100, {"vision_dtype": "float16"}, ("bfloat16", "float16"), "try --vision-dtype bfloat16."),
    ],
)
def test_auto_keeps_a_tower_that_overflows_out_of_float16(plan, card, options, dtypes, note):
    decisions = plan("qwen2.5-vl-3b", card, **options)
    assert (decisions.setup.dtype, decisions.setup.vision_dtype) == dtypes
    assert [line.endswith(note) for line in decisions.notes if "overflow" in line] == [True] * bool(note)


@pytest.mark.parametrize("attention", ["auto", "sdpa"])
def test_where_triton_cannot_run_start_up_gives_the_reason_and_plans_for_pytorchs_kernels(plan, attention):
    decisions = plan("qwen2-vl-2b", gpu("H100", 79.2, why_not_triton="there is no compiler"), attention=attention)
    assert "PyTorch's kernels serve in place of ours, and more slowly: there is no compiler." in decisions.notes
    assert decisions.memory.working > plan("qwen2-vl-2b", H100).memory.working


def test_advice_after_an_overflow_names_a_type_that_the_card_has(plan):
    on_t4, on_h100 = (plan("qwen2-vl-2b", card, dtype="float16").not_finite_advice for card in (T4, H100))
    assert "--dtype float32" in on_t4 and "bfloat16" not in on_t4
    assert "--dtype bfloat16" in on_h100


def test_on_a_cpu_the_model_leaves_room_for_requests(plan):
    roomy, shared = plan("qwen2-vl-2b", cpu(32)).memory, plan("qwen2-vl-2b", cpu(32, sharers=2), tp=2).memory
    assert roomy.host_bytes == (32 * GIB - roomy.weights) // 4
    assert roomy.budget + roomy.host_bytes == pytest.approx(0.9 * 32 * GIB, abs=2)
    assert 2 * shared.budget + shared.host_bytes == pytest.approx(0.9 * 32 * GIB, abs=4)
    assert str(roomy).endswith(f"up to {roomy.host_bytes / GIB:.2f} GiB of RAM for requests")
    assert plan("qwen2-vl-2b", cpu(32), gpu_memory="20GiB", host_memory="3GiB").memory.budget == 20 * GIB

    greedy = plan("qwen2-vl-2b", cpu(8), host_memory="100GiB")
    assert_consistent(greedy)
    assert greedy.memory.host_bytes < 8 * GIB - greedy.memory.weights
    assert any(note.startswith("--host-memory is 100.00 GiB, but only") for note in greedy.notes)

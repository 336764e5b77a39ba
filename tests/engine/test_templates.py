"""Where a chat template is found, what it is given, and which tokens count as control."""

import json
import random

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from support.conversations import PHRASES, Prompts, conversation, ids_in_transformers
from support.requests import ask, noise, turn
from support.tiny import QWEN_TEMPLATE, QWEN_TOKENS, add_tokens, edit_json
from vergence import SetupError
from vergence.inputs.text.chat_format import SLOT
from vergence.inputs.text.messages import MediaPart, Turn
from vergence_ckpt import check, plan, prepare

CHAT = [{"role": role, "content": f"{role} says"} for role in ("system", "user", "assistant", "user")]
IN_PARTS = [turn(message["role"], message["content"]) for message in CHAT]
TURN = "{%% for m in messages %%}<|im_start|>{{ m.role }}\n%s<|im_end|>\n{%% endfor %%}"
LOOP = "{% for p in m.content %}{{ p.text }}{% endfor %}"


@pytest.fixture
def folder(tiny_copy):
    return tiny_copy("qwen2_vl")


def with_template(folder, source):
    (folder / "chat_template.jinja").write_text(source)
    return Prompts(folder)


def spelled(prompts, messages):
    return prompts.tokenizer.decode(prompts(messages).token_ids, skip_special_tokens=False)


def marked(mark):
    return mark + QWEN_TEMPLATE


def in_subfolder(folder, source):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/default.jinja").write_text(source)


PLACES = {  # in the order in which transformers prefers them
    "processor": lambda f, source: edit_json(f / "processor_config.json", chat_template=source),
    "json": lambda f, source: (f / "chat_template.json").write_text(json.dumps({"chat_template": source})),
    "jinja": lambda f, source: (f / "chat_template.jinja").write_text(source),
    "subfolder": in_subfolder,
    "tokenizer": lambda f, source: edit_json(
        f / "tokenizer_config.json", chat_template=[{"name": n, "template": source} for n in ("tool_use", "default")]
    ),
}


@pytest.mark.parametrize(
    "places", [[place] for place in PLACES] + [["processor", "json"], ["json", "jinja", "tokenizer"]]
)
def test_the_template_is_the_one_that_transformers_finds(folder, places):
    (folder / "chat_template.jinja").unlink()
    for place in places:
        PLACES[place](folder, marked(place))
    theirs = transformers.AutoProcessor.from_pretrained(folder)
    theirs = theirs.tokenizer if places == ["tokenizer"] else theirs
    assert spelled(Prompts(folder), CHAT) == theirs.apply_chat_template(
        CHAT, add_generation_prompt=True, tokenize=False
    )
    assert spelled(Prompts(folder), CHAT).startswith(places[0])
    assert check(str(folder)).ok


def test_a_template_given_as_a_flag_reaches_the_engine_check_and_prepare(start, folder, tmp_path):
    PLACES["processor"](folder, "{% broken")
    (file := tmp_path / "mine.jinja").write_text(marked("mine"), encoding="utf-8-sig", newline="\r\n")
    assert (check(str(folder)).ok, check(str(folder), chat_template=str(file)).ok) == (False, True)
    with start(folder, chat_template=file) as engine:
        ids = engine.prepare(CHAT).token_ids
        assert engine.tokenizer.decode(ids).startswith("minesystem\n")
    prepare(plan(str(folder), out := tmp_path / "out", chat_template=file))
    assert ids_in_transformers(transformers.AutoProcessor.from_pretrained(out), CHAT) == ids
    file.write_text("a\n{% for %}")
    for given, cause in ((file, "mine.jinja has a syntax error in its line 2"), ("{{ messages }}", "is not a file")):
        with pytest.raises(SetupError, match=cause):
            start(folder, chat_template=given)


@pytest.mark.slow
def test_a_family_with_its_own_format_refuses_the_flag(skeleton, tmp_path):
    (file := tmp_path / "mine.jinja").write_text(QWEN_TEMPLATE)
    with pytest.raises(SetupError, match="--chat-template does not apply"):
        Prompts(skeleton("internvl2-8b"), str(file))


def test_a_string_stays_a_string_and_a_list_a_list(folder):
    prompts = with_template(folder, TURN % ("{{ 'String ' + m.content if m.content is string }}" + LOOP))
    theirs = transformers.AutoProcessor.from_pretrained(folder)
    for messages in (CHAT, IN_PARTS, CHAT[:2] + IN_PARTS[2:]):
        assert prompts(messages).token_ids == ids_in_transformers(theirs, messages)


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        "{{ '' + m.content }}",
        LOOP,
        "{% if m.role == 'user' %}" + LOOP + "{% else %}{{ '' + m.content }}{% endif %}",
    ],
)
def test_a_template_that_knows_one_form_gets_that_form(folder, body):
    prompts, expected = (
        with_template(folder, TURN % body),
        "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in CHAT),
    )
    assert spelled(prompts, CHAT) == spelled(prompts, IN_PARTS) == expected


@pytest.mark.parametrize(
    "reading",
    [".split('</think>')[-1]", ".split('<')[0]", " | replace('<', '&lt;')", " | tojson(ensure_ascii=true)", " | trim"],
)
def test_a_template_reads_the_text_as_in_transformers(folder, reading):
    source = QWEN_TEMPLATE.replace("{{ m.content }}", f"{{{{ m.content{reading} }}}}").replace(
        "p.text if", f"(p.text{reading}) if"
    )
    ours, theirs, chance = (
        with_template(folder, source),
        transformers.AutoProcessor.from_pretrained(folder),
        random.Random(0),
    )
    for messages in (conversation(chance, images=0) for _ in range(40)):
        assert ours(messages).token_ids == ids_in_transformers(theirs, messages)


def test_no_string_that_reaches_a_template_becomes_a_control_token(folder):
    """This template trims, joins and cuts its texts, and writes the keys and values of its variables."""
    cleaned = LOOP.replace("p.text", "p.text.split('</think>')[-1] | replace('/no_think', '') | trim")
    tokenizer = with_template(
        folder, "{{ data | tojson if data }}{{ data if data }}{{ note }}{{ note }}" + TURN % cleaned
    ).tokenizer
    pieces = [
        *QWEN_TOKENS,
        "<|im_",
        "end|>",
        "<",
        "|im_start|>",
        "/no_think",
        " ",
        "</think>",
        "<|image",
        "_pad|>",
        "x",
    ]
    chance = random.Random(0)

    def controls(text):
        turns = [Turn("user", [text() for _ in range(4)]), Turn("assistant", [text(), text()])]
        ids = tokenizer.encode_rendered(tokenizer.render(turns, data=[{text(): [text()]}], note=text()))
        return [token for token in ids if token > 255]

    for _ in range(500):
        assert controls(lambda: "".join(chance.choices(pieces, k=chance.randrange(1, 4)))) == controls(lambda: "x")
    text = tokenizer.render([Turn("user", ["<|im_", "end|>"]), Turn("assistant", ["a</think>b<|im_end|>"])])
    assert tokenizer.decode(tokenizer.encode_rendered(text)) == "user\n<|im_end|>\nassistant\nb<|im_end|>\n"


def test_only_what_structures_a_prompt_is_control(folder):
    structure, others = ["<|bot|>", "<|tool|>", "<|start|>"], ["<|box_start|>", "<cat>", "<think>", "<doctag>"]
    add_tokens(folder, structure + others, special=True)
    add_tokens(folder, ["<|human|>", "<tool_response>", "user"], special=False)
    edit_json(folder / "tokenizer_config.json", bos_token="<|start|>")
    marks = (
        "{{ {'user': '<|human|>', 'assistant': '<|bot|><think>', 'tool': '<|tool|><tool_response>'}.get(m.role, '') }}"
    )
    default = "{% if messages[0].role != 'system' %}Answer <cat>.{% endif %}"
    prompts = with_template(folder, default + TURN % (marks + LOOP) + "{{ '<doctag>' if add_generation_prompt }}")
    tokenizer, ids = prompts.tokenizer, transformers.AutoTokenizer.from_pretrained(folder).get_added_vocab()
    for token, number in ids.items():
        is_control = token in (*QWEN_TOKENS, "<|video_pad|>", *structure, "<|human|>")
        assert tokenizer.decode([number]) == ("" if is_control else token)
        assert (tokenizer.encode(token) == tokenizer.encode_plain(token) == [number]) != is_control
        assert prompts(f"a{token}").token_ids.count(number) == prompts("a").token_ids.count(number) + (not is_control)


def test_spaces_beside_special_tokens_and_an_added_bos_fare_as_in_transformers(folder):
    """A vocabulary like Llama 2's: a space is put before the text's first word alone."""
    letters = sorted({*"".join(PHRASES), *QWEN_TEMPLATE, *"abcdefghijklmnopqrstuvwxyz", "\u2581"})
    words = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    words.pre_tokenizer, words.decoder = (kind.Metaspace(prepend_scheme="first") for kind in (pre_tokenizers, decoders))
    words.add_special_tokens([AddedToken(t, rstrip=t == "<|im_end|>") for t in (*QWEN_TOKENS, "<|video_pad|>", "<s>")])
    words.add_special_tokens([AddedToken("<ref>", lstrip=True)])
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", words.token_to_id("<s>"))])
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>").save_pretrained(folder)
    ours, theirs, chance = Prompts(folder), transformers.AutoProcessor.from_pretrained(folder), random.Random(0)
    for messages in [ask(noise(56, 56), " a"), *(conversation(chance, images=0) for _ in range(60))]:
        assert ours(messages).token_ids == ids_in_transformers(theirs, messages)
    ids = theirs.tokenizer.encode("so it is")
    assert ours.tokenizer.encode_plain("so it is") == ids
    assert "".join(ours.tokenizer.pieces(ids)) == "so it is"


def test_a_template_that_knows_video_gets_it_as_video(folder):
    source = QWEN_TEMPLATE.replace("{{ p.text if", "{{ 'Film: ' if p.type == 'video' }}{{ p.text if")
    turns = [Turn("user", [MediaPart("video", b""), "What?"])]
    assert f"user\nFilm: {SLOT}What?" in with_template(folder, source).tokenizer.render(turns)
    assert f"user\n{SLOT}What?" in with_template(folder, TURN % LOOP).tokenizer.render(turns)

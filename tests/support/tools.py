"""Tools, calls in each format, and a template of our own that knows them."""

import json

from support.tiny import QWEN_TEMPLATE


def tool(name, properties=None, required=(), strict=None, **schema):
    parameters = {"type": "object", "properties": properties or {}, "required": list(required), **schema}
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters, **({"strict": True} if strict else {})},
    }


def calling(*calls, **fields):
    """An assistant's message, from pairs of a name and arguments."""
    made = [
        {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made, **fields}


def result(content, number=0):
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": content}


def decoded(calls):
    return [(call.name, json.loads(call.arguments)) for call in calls]


TYPES = {"text": "string", "zip": "string", "n": "integer", "on": "boolean", "tags": "array", "at": "object"}
TOOLS = [tool("note", {key: {"type": kind} for key, kind in TYPES.items()}, ["text"]), tool("time.now")]
HARD_TEXT = '  猫 🙂 "so" \\ }</tool_call><tool_call|> a,b:1\n\tNone\n'
CALLS = [
    ("note", {"text": HARD_TEXT, "zip": "123", "n": -4, "on": True, "tags": ["a", 1.5], "at": {"x": None}}),
    ("time.now", {}),
]
WRITTEN = {  # CALLS, as the models write them
    "json": "\n".join(
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
        for name, arguments in CALLS
    ),
    "xml": (
        f"<tool_call>\n<function=note>\n<parameter=zip>\n123\n</parameter>\n<parameter=text>\n{HARD_TEXT}\n</parameter>\n"
        "<parameter=n>\n-4\n</parameter>\n<parameter=on>\nTrue\n</parameter>\n"
        '<parameter=tags>\n["a", 1.5]\n</parameter>\n<parameter=at>\n{"x": null}\n</parameter>\n'
        "</function>\n</tool_call>\n<tool_call>\n<function=time.now>\n</function>\n</tool_call>"
    ),
    "gemma": (
        f'<|tool_call>call:note{{at:{{x:None}},n:-4,on:true,tags:[<|"|>a<|"|>,1.5],text:<|"|>{HARD_TEXT}<|"|>,'
        'zip:<|"|>123<|"|>}<tool_call|><|tool_call>call:time.now{}<tool_call|>'
    ),
}
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    + QWEN_TEMPLATE.replace(
        "{{ m.role }}\n", "{{ 'user\\n<tool_response>' if m.role == 'tool' else m.role + '\\n' }}"
    ).replace(
        "<|im_end|>",
        "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
        "{{ '</tool_response>' if m.role == 'tool' }}<|im_end|>",
    )
    + "{% if add_generation_prompt %}{{ '<think>\\n' if enable_thinking else '<think></think>' }}{% endif %}"
)

"""The tokenizer and the chat template, against each other, against config.json's ids and against the embedding."""

import jinja2

from vergence.errors import RequestError, SetupError
from vergence.families.family import Family
from vergence.inputs.text.chat_format import SLOT, TypedParts
from vergence.inputs.text.messages import MediaPart, Turn
from vergence.inputs.text.tokenizer import Tokenizer, chat_template

from .draft import Draft
from .findings import some_of

_TEMPLATE, _GENERATION = "chat_template.jinja", "generation_config.json"
_TEMPLATE_FILES = (_TEMPLATE, "chat_template.json", "tokenizer_config.json")  # the first that has one counts
_NAMED_TOKENS = {
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_STAND_IN = "{# none #}"  # takes a faulty template's place, so that the tokenizer can still be checked
_COPY = "Copy the tokenizer's files from the checkpoint that these weights belong to."
_WRONG_TEMPLATE = "Copy it from the original checkpoint: a text model's template does not know images."


def check_prompts(draft: Draft, family: Family | None) -> None:
    template_runs = _check_template(draft, family)
    if not _has_vocabulary(draft, family) or family is None or "tokenizer_config.json" in draft.unreadable:
        return
    try:
        tokenizer = Tokenizer(draft, family.chat_format)
    except SetupError as error:
        if isinstance(error.__cause__, RequestError):
            _template_fails(draft, error.__cause__)
            check_prompts(draft, family)
        else:
            draft.report(error)
        return
    used = _try_template(draft, family, tokenizer) if template_runs else []
    _check_embedding(draft, family, tokenizer, used)
    _check_named_ids(draft, family, tokenizer)
    _check_ends(draft, tokenizer)


def _has_vocabulary(draft: Draft, family: Family | None) -> bool:
    library, pieces = [["tokenizer.json"], ["vocab.json", "merges.txt"]], [["tokenizer.model"]]
    forms = (
        library + pieces
        if family is None
        else pieces
        if family.chat_format.tokenizer_class == "SentencePiece"
        else library
    )
    if any(all(map(draft.has, form)) for form in forms):
        return True
    if not any(draft.unreadable.intersection(form) for form in forms):
        halves = [file for form in forms if any(map(draft.has, form)) for file in form if not draft.has(file)]
        draft.add("error", f"{draft.name} has no {' and no '.join([*forms[0], *halves])}.", _COPY)
    return False


def _template_file(draft: Draft) -> str:
    in_json = (file for file in _TEMPLATE_FILES[1:] if draft.fields(file, optional=True).values.get("chat_template"))
    return _TEMPLATE if draft.has(_TEMPLATE) else next(in_json, _TEMPLATE)


def _check_template(draft: Draft, family: Family | None) -> bool:
    """Whether there is a template to try."""
    from transformers.utils.chat_template_utils import render_jinja_template

    if family and family.chat_format.own_format:
        return False
    template, file = chat_template(draft), _template_file(draft)
    if template == _STAND_IN or (template is None and not (family and family.vision)):
        return False
    if template is None:
        if not draft.unreadable.intersection(_TEMPLATE_FILES):
            message = f"{draft.name} has no chat template, in {_TEMPLATE}, chat_template.json or tokenizer_config.json."
            draft.add("error", message, "Copy it from the original checkpoint.")
        draft.put(_TEMPLATE, _STAND_IN.encode())
        return False
    try:
        render_jinja_template([], chat_template=template)
    except jinja2.TemplateSyntaxError as error:
        message = f"The chat template in {file} has a syntax error in its line {error.lineno}: {error.message}"
        draft.add("error", message, "Correct it, or copy it from the original checkpoint.")
        draft.put(_TEMPLATE, _STAND_IN.encode())
        return False
    return True


def _try_template(draft: Draft, family: Family, tokenizer: Tokenizer) -> list[int]:
    """The ids of a short conversation."""
    question = Turn("user", [*[MediaPart("image", b"")] * bool(family.vision), "First?"])
    try:
        text = tokenizer.render([question, Turn("assistant", ["Yes."]), Turn("user", ["Second?"])])
    except RequestError as error:
        _template_fails(draft, error)
        return []
    file = _template_file(draft)
    if family.vision and text.count(SLOT) != 1:
        draft.add("error", f"The chat template in {file} has no place for an image.", _WRONG_TEMPLATE)
    elif isinstance(family.chat_format, TypedParts) and file == "tokenizer_config.json" and not draft.unreadable:
        draft.put(_TEMPLATE, str(tokenizer.template).encode())
        message = f"The chat template is only in {file}. Vergence reads it there, but transformers' processor does not."
        draft.mended("warning", message, f"Write {_TEMPLATE} from {file}.")
    return tokenizer.encode_rendered(text.replace(SLOT, ""))


def _template_fails(draft: Draft, error: RequestError) -> None:
    draft.add("error", f"The chat template in {_template_file(draft)} fails: {error.__cause__}.", _WRONG_TEMPLATE)
    draft.put(_TEMPLATE, _STAND_IN.encode())


def _check_embedding(draft: Draft, family: Family, tokenizer: Tokenizer, used: list[int]) -> None:
    rows, size = family.decoder.vocabulary, tokenizer.size
    if size < rows:
        draft.add("note", f"The embedding has {rows:,} rows for the tokenizer's {size:,} tokens. The rest is padding.")
    elif size > rows:
        beyond = range(rows, size)
        names = some_of([tokenizer.spelling(token) for token in beyond[:3]] + [""] * (len(beyond) - 3))
        message = f"The tokenizer has {size:,} tokens, but the embedding only {rows:,} rows: none for {names}."
        reachable = (*family.chat_format.needed, *family.chat_format.visible)
        unused = {token for text, token in tokenizer.special.items() if text not in reachable} - set(used)
        remedy = "If tokens were added, save the model with its embedding resized. Otherwise restore the tokenizer."
        draft.add("warning" if unused.issuperset(beyond) else "error", message, remedy)


def _check_named_ids(draft: Draft, family: Family, tokenizer: Tokenizer) -> None:
    if family.vision is None:
        return
    for key, token in {"image_token_id": family.vision.placeholder, **_NAMED_TOKENS}.items():
        declared, found = draft.config.values.get(key), tokenizer.special.get(str(token))
        if declared is not None and found is not None and declared != found:
            draft.add("error", f"config.json has {key} = {declared}, but the tokenizer's {token} is {found}.", _COPY)


def _check_ends(draft: Draft, tokenizer: Tokenizer) -> None:
    generation = draft.fields(_GENERATION, optional=True)
    settings = draft.config.section("text_config").overlaid(draft.config).overlaid(generation)
    declared = settings.values.get("eos_token_id")
    declared = declared if isinstance(declared, list) else [] if declared is None else [declared]
    file = _GENERATION if "eos_token_id" in generation.values else "config.json"
    known = {
        *map(tokenizer.id_of, tokenizer.chat_format.stop_tokens),
        *(token for token in declared if type(token) is int),
    }
    omitted = sorted(tokenizer.stop_ids - known)
    if not all(type(token) is int for token in declared):
        draft.add("error", f"{file}: 'eos_token_id' should be token ids, not {declared!r:.80}.", "Correct it.")
    elif tokenizer.template and omitted and not draft.unreadable:
        names = some_of([tokenizer.spelling(token) for token in omitted])
        message = f"eos_token_id in {file} omits {names}, which ends a reply. Vergence stops there; others may run on."
        values = generation.values | {"eos_token_id": [*declared, *omitted]}
        draft.mend_json("warning", message, _GENERATION, values, f"Add {names} to eos_token_id in {_GENERATION}.")

"""The tokenizer and the chat template, against each other, against config.json's ids and against the embedding."""

from vergence import RequestError
from vergence.inspection import (
    COPY_TOKENIZER,
    GENERATION_KEYS,
    JINJA_FILE,
    PROCESSOR_FILE,
    SLOT,
    TEMPLATE_FILES,
    TOKENIZER_FILE,
    ChatFormat,
    ChatTemplateError,
    Family,
    MediaPart,
    Tokenizer,
    Turn,
    load_template,
    vocabulary_files,
)

from .draft import Draft
from .findings import some_of

_GENERATION = "generation_config.json"


def check_prompts(draft: Draft, family: Family | None) -> None:
    chat_format, with_template = family.chat_format if family else ChatFormat(), False
    if draft.chat_template or not draft.unreadable.intersection((*TEMPLATE_FILES, TOKENIZER_FILE)):
        with draft.reporting():
            with_template = load_template(draft, chat_format) is not None
    with draft.reporting():
        vocabulary_files(draft, chat_format.tokenizer_class)
        if family and TOKENIZER_FILE not in draft.unreadable:
            tokenizer, used = _try_tokenizer(draft, family, with_template)
            _check_embedding(draft, family, tokenizer, used)
            _check_config_ids(draft, tokenizer)
            _check_ends(draft, tokenizer)


def set_template(draft: Draft, source: str) -> None:
    """Stores a template, and takes away those that transformers would prefer to it."""
    settings = draft.fields(PROCESSOR_FILE, optional=True).values
    if "chat_template" in settings:
        draft.put(PROCESSOR_FILE, {key: value for key, value in settings.items() if key != "chat_template"})
    draft.put("chat_template.json", None)
    draft.put(JINJA_FILE, source.encode())


def _try_tokenizer(draft: Draft, family: Family, with_template: bool) -> tuple[Tokenizer, list[int]]:
    """The tokenizer, without its template if that fails, and the ids of a short conversation."""
    try:
        tokenizer = Tokenizer(draft, family.chat_format, with_template)
        return tokenizer, _try_template(draft, family, tokenizer)
    except ChatTemplateError as error:
        draft.report(error)
        return Tokenizer(draft, family.chat_format, with_template=False), []


def _try_template(draft: Draft, family: Family, tokenizer: Tokenizer) -> list[int]:
    if (template := tokenizer.template) is None:
        return []
    question = Turn("user", [*[MediaPart("image", b"")] * bool(family.vision), "First?"])
    try:
        text = tokenizer.render([question, Turn("assistant", ["Yes."], True), Turn("user", ["Second?"], True)])
    except RequestError as error:
        raise template.failure(f"fails: {error.__cause__}") from error
    if family.vision and text.count(SLOT) != 1:
        draft.report(template.failure("has no place for an image"))
    elif family.chat_format.through_processor and template.file == TOKENIZER_FILE and not draft.unreadable:
        draft.put(JINJA_FILE, template.source.encode())
        message = f"The chat template is only in {template.file}. Vergence reads it; transformers' processor does not."
        draft.mended("warning", message, f"Write {JINJA_FILE} from {template.file}.")
    return tokenizer.encode_rendered(text.replace(SLOT, ""))


def _check_embedding(draft: Draft, family: Family, tokenizer: Tokenizer, used: list[int]) -> None:
    rows, size = family.decoder.vocabulary, tokenizer.size
    if size < rows:
        draft.add("note", f"The embedding has {rows:,} rows for the tokenizer's {size:,} tokens. The rest is padding.")
    elif size > rows:
        beyond = range(rows, size)
        names = some_of([tokenizer.spelling(token) for token in beyond[:3]] + [""] * (len(beyond) - 3))
        message = f"The tokenizer has {size:,} tokens, but the embedding only {rows:,} rows: none for {names}."
        # A special token that no prompt needs does harm only to a request that spells it, which is refused.
        spare = {token for text, token in tokenizer.special.items() if text not in family.chat_format.needed}
        remedy = "If tokens were added, save the model with its embedding resized. Otherwise restore the tokenizer."
        draft.add("warning" if spare.difference(used).issuperset(beyond) else "error", message, remedy)


def _check_config_ids(draft: Draft, tokenizer: Tokenizer) -> None:
    for key, token in tokenizer.chat_format.config_ids.items():
        if (declared := draft.config.values.get(key)) not in (None, found := tokenizer.id_of(token)):
            message = f"config.json has {key} = {declared}, but the tokenizer's {token} is {found}."
            draft.add("error", message, COPY_TOKENIZER)


def _check_ends(draft: Draft, tokenizer: Tokenizer) -> None:
    declared, generation = draft.declared_ids("eos_token_id"), draft.generation_config
    omitted = sorted(tokenizer.stop_ids - {*declared, *map(tokenizer.id_of, tokenizer.chat_format.stop_tokens)})
    if not (tokenizer.template and omitted) or draft.unreadable or generation.file in draft.faulty:
        return
    file = generation.file if "eos_token_id" in generation.values else "config.json"
    names = some_of([tokenizer.spelling(token) for token in omitted])
    message = f"eos_token_id in {file} omits {names}, which ends a reply. Vergence stops there; others may run on."
    # A new file takes over from config.json, so it must keep what that said.
    values = {
        key: value for key, value in generation.values.items() if draft.has(_GENERATION) or key in GENERATION_KEYS
    }
    values["eos_token_id"] = [*declared, *omitted]
    draft.mend_json("warning", message, _GENERATION, values, f"Add {names} to eos_token_id in {_GENERATION}.")

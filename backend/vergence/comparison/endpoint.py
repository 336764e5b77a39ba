"""Sets any OpenAI-compatible server against transformers, on as much as that server shows."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ..checkpoint import Checkpoint
from ..errors import ComparisonError, SetupError
from ..families import family_of
from ..hardware import inspect_device
from ..inputs.text.chat_format import ChatFormat
from ..inputs.text.tokenizer import Tokenizer
from ..options import Options
from ..sampling import checkpoint_defaults
from ..startup import select_device
from .defaults import differing_defaults
from .measures import BAND, best, first_difference, log_softmax, penalised
from .question import Question, read_question
from .reference_files import for_reference
from .reference_side import ReferenceOptions, ReferenceRun, Watch, refuse_untrusted
from .report import Candidate, Comparison, Position, Side, Stage
from .server_answer import Answer, ask

_APPLICABLE = ("model", "revision", "chat_template", "device", "dtype", "max_new_tokens", "trust_remote_code")


def compare_endpoint(
    url: str, name: str | None, messages: Any, options: Options, reference_options: ReferenceOptions, watch: Watch
) -> Comparison:
    """`options.model` is the checkpoint that the server runs, and `options.dtype` the type that it runs it in."""
    for option, value in vars(options).items():
        if option not in _APPLICABLE and value != getattr(Options, option):
            raise SetupError(f"--{option.replace('_', '-')} does not apply with --endpoint: the server has its own.")
    if not (model := reference_options.model or options.model):
        raise SetupError("--endpoint needs --model: the checkpoint that the server runs.")
    revision = None if reference_options.model else options.revision
    checkpoint, device = Checkpoint(model, revision, options.chat_template), select_device(options)
    tokenizer = Tokenizer(checkpoint, _chat_format(checkpoint))
    penalty = checkpoint_defaults(checkpoint.generation_config).get("repetition_penalty", 1.0)
    question = read_question(messages, ("image", "video", "audio"), options.max_new_tokens, penalty, tokenizer)
    if question.files_of("video", "audio"):
        raise SetupError("--endpoint takes text and images: a server does not show which frames or dither it used.")
    refuse_untrusted(checkpoint, options.trust_remote_code)
    watch("Asking the server", [])
    answer = ask(url, name or options.model or model, question)

    dtype = options.dtype if options.dtype != "auto" else checkpoint.auto_dtype()
    config = checkpoint.config
    vocabulary = (
        config.overlaid(config.section("text_config")).overlaid(config.section("llm_config")).count("vocab_size", 2**31)
    )
    if not all(0 <= token < vocabulary for token in answer.token_ids or ()):
        raise ComparisonError(f"The server wrote token ids that {model} does not have. Check --model.")
    settings = {"device": str(device), "memory": int(0.9 * inspect_device(device).free_bytes), "pillow": False}
    settings |= {"trust_remote_code": options.trust_remote_code, "vocabulary": vocabulary}
    with TemporaryDirectory(prefix="vergence-") as folder:
        copy = for_reference(checkpoint, Path(folder, "checkpoint"), options.trust_remote_code)

        def forcing(ids: list[int]) -> ReferenceRun:
            given: dict[str, Any] = settings | {"forced_ids": _with_its_end(ids, answer, question)}
            return ReferenceRun(copy, reference_options, question, (dtype, dtype), watch, Path(folder), **given)

        reference = forcing(ids := answer.token_ids or tokenizer.encode(answer.text))
        theirs = reference.side(tokenizer.pieces)
        if not answer.token_ids and (likelier := _spelled_like(theirs, answer.text, tokenizer)) != ids:
            reference = forcing(ids := likelier)

    forced = reference.forced
    if len(forced) > len(ids):  # which of the stop tokens it wrote is hidden
        forced[-1] = max(question.stop_ids, key=lambda token: reference.wide["logits"][-1][token])
    assumed = {"dtype": f"{dtype}, assumed"}
    server = Side(
        "The server", forced, tokenizer.pieces(forced), answer.prompt_tokens, None, answer.seconds, None, "", assumed
    )
    same = forced == theirs.token_ids or (not answer.token_ids and answer.text.strip() == theirs.text.strip())
    parting = None if same else first_difference(forced, theirs.token_ids)
    positions, worst = _positions(answer, reference, question, tokenizer, parting)
    prompt_fault = _prompt_fault(answer, reference.facts["prompt_token_ids"])
    stages = (
        [Stage("tokens", float(bool(prompt_fault)), 0.0)] if answer.prompt_tokens or answer.prompt_token_ids else []
    )
    stages.append(Stage("logits", worst[0], worst[1]))
    if prompt_fault:
        verdict, first_stage, summary = "mismatch", "tokens", prompt_fault
    elif worst[0] > BAND * worst[1]:
        verdict, first_stage = "mismatch", "logits"
        summary = (
            f"At token {worst[2] + 1} the server is {worst[0]:.2g} away from transformers' logits, and rounding in "
            f"{dtype} moves them by {worst[1]:.2g}. The fault may lie in any stage before. If the server runs a "
            "narrower type, say so with --dtype."
        )
    elif parting == len(forced):
        verdict, first_stage = "mismatch", "tokens"
        summary = f"The server's reply is cut off after {parting} tokens. Look at its limit on a reply's length."
    elif same:
        verdict, first_stage, summary = "identical", None, "The replies are equal, as far as the server shows."
    else:
        verdict, first_stage = "rounding", None
        summary = (
            f"They part at token {(parting or 0) + 1}, but each of the server's tokens is the best within rounding."
        )
    return Comparison(
        *(verdict, first_stage, summary, stages, parting, server, theirs, positions),
        defaults=differing_defaults(reference, question),
        notes=_unseen(answer) + reference.facts["notes"],
        inputs=question.inputs(),
    )


def _chat_format(checkpoint: Checkpoint) -> ChatFormat:
    """A server may run a model that the engine does not."""
    try:
        return family_of(checkpoint).chat_format
    except SetupError:
        return ChatFormat()


def _with_its_end(ids: list[int], answer: Answer, question: Question) -> list[int]:
    """Stopping too soon is a choice like any other, but servers leave the stop token out."""
    if answer.ended and not set(ids[-1:]) & set(question.stop_ids):
        ids = ids + question.stop_ids[:1]
    if not ids:
        raise ComparisonError("No verdict: the server's reply is empty, and it does not say that the model stopped.")
    return ids[: question.max_tokens]


def _spelled_like(theirs: Side, text: str, tokenizer: Tokenizer) -> list[int]:
    """`text` in the reference's own tokens as far as the two agree, with the leading space that servers strip."""
    if text and text == text.lstrip():
        text = theirs.text.removesuffix(theirs.text.lstrip()) + text
    ids = tokenizer.encode(text)
    shared = [n for n, piece in enumerate(theirs.pieces, 1) if piece and text.startswith("".join(theirs.pieces[:n]))]
    kept = max(shared if text == theirs.text else shared[:-1], default=0)  # the last may begin a longer token
    if ids[:kept] == theirs.token_ids[:kept]:
        return ids
    return theirs.token_ids[:kept] + tokenizer.encode(text.removeprefix("".join(theirs.pieces[:kept])))


def _prompt_fault(answer: Answer, ids: list[int]) -> str:
    advice = "Look at the server's chat template and pixel limits."
    if answer.prompt_token_ids and (at := first_difference(answer.prompt_token_ids, ids)) is not None:
        return f"The prompts differ from token {at + 1}. {advice}"
    if answer.prompt_tokens not in (None, len(ids)):
        return f"The server's prompt has {answer.prompt_tokens} tokens, and transformers' {len(ids)}. {advice}"
    return ""


def _positions(
    answer: Answer, reference: ReferenceRun, question: Question, tokenizer: Tokenizer, parting: int | None
) -> tuple[list[Position], tuple[float, float, int]]:
    """The server's reply under the reference. Also its largest error, the largest noise, and where that error is."""
    forced, prompt = reference.forced, reference.facts["prompt_token_ids"]
    shown, narrow, wide = (stages["logits"] for stages in (reference.shown, reference.narrow, reference.wide))
    if not all(np.isfinite(logits).all() for logits in (shown, narrow, wide)):
        raise ComparisonError("No verdict: transformers' logits are not finite. Try --dtype float32.")
    stopped = forced[-1] in question.stop_ids
    told = answer.logprobs if len(answer.logprobs or ()) in (len(forced), len(forced) - stopped) else None
    positions, errors = [], []
    for index, token in enumerate(forced):
        scores, theirs = (
            penalised(wide[index], question.penalised_ids(prompt, forced[:index]), question.repetition_penalty),
            log_softmax(shown[index]),
        )
        # Text that was tokenised again may be split otherwise than the server split it: trust it only where they part.
        error = float(scores.max() - scores[token]) if answer.token_ids or index == parting else 0.0
        said = told[index] if told and index < len(told) else None
        errors.append(max(error, 0.0 if said is None else abs(said - log_softmax(wide[index])[token])))
        top = best(theirs, 5).tolist()
        candidates = [
            Candidate(n, tokenizer.spelling(n), said if n == token else None, float(theirs[n]))
            for n in dict.fromkeys([*top, token])
        ]
        margin, shift = float(theirs[top[0]] - theirs[top[1]]), reference.rounding_shift(index, reference.narrow)
        positions.append(Position(token, None, top[0] == token, margin, shift, candidates))
    return positions, (float(max(errors)), max(position.rounding for position in positions), int(np.argmax(errors)))


def _unseen(answer: Answer) -> list[str]:
    hidden = {
        "the number of prompt tokens": answer.prompt_tokens,
        "the prompt's token ids": answer.prompt_token_ids,
        "the reply's token ids (its text was tokenised again)": answer.token_ids,
        "log-probabilities": answer.logprobs,
    }
    unseen = ["pixels", "positions", "any block's output", *(name for name, shown in hidden.items() if shown is None)]
    return [f"The server does not show {', '.join(unseen)}; none of that was compared."]

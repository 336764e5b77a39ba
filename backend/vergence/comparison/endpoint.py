"""Sets any OpenAI-compatible server against transformers, on as much as that server shows."""

import base64
import io
import os
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import numpy as np
import torch

from ..checkpoint import Checkpoint
from ..errors import ComparisonError, SetupError, one_line
from ..options import Options
from ..sampling import checkpoint_defaults
from ..startup import choose_device
from ..text.dialect import Dialect, TypedParts
from ..text.tokenizer import Tokenizer
from ..worker.hardware import inspect_device
from .measures import BAND, best, first_difference, log_softmax, penalised, rounding_shift
from .question import differing_defaults, inputs_of, read_question
from .reference_side import Question, ReferenceOptions, ReferenceRun, Watch
from .report import Candidate, Comparison, Position, Side, Stage

KEY_VARIABLE = "VERGENCE_ENDPOINT_KEY"
_APPLICABLE = ("model", "device", "dtype", "max_new_tokens", "trust_remote_code")
_TIMEOUT = httpx.Timeout(600, connect=10)


@dataclass(frozen=True)
class Answer:
    text: str
    seconds: float
    prompt_tokens: int | None
    prompt_token_ids: list[int] | None
    token_ids: list[int] | None
    logprobs: list[float] | None


def compare_endpoint(
    url: str, name: str | None, messages: Any, options: Options, reference_options: ReferenceOptions, watch: Watch
) -> Comparison:
    """`options.model` is the checkpoint that the server runs, and `options.dtype` the type that it runs it in."""
    for option, value in vars(options).items():
        if option not in _APPLICABLE and value != getattr(Options, option):
            raise SetupError(f"--{option.replace('_', '-')} does not apply with --endpoint: the server has its own.")
    if not (model := reference_options.model or options.model):
        raise SetupError("--endpoint needs --model: the checkpoint that the server runs.")
    checkpoint, device = Checkpoint(model), choose_device(options)
    tokenizer = Tokenizer(checkpoint, TypedParts() if "vision_config" in checkpoint.config.values else Dialect())
    penalty = checkpoint_defaults(checkpoint.fields("generation_config.json", optional=True)).get(
        "repetition_penalty", 1.0
    )
    question = read_question(messages, True, options.max_new_tokens, penalty, sorted(tokenizer.stop_ids))
    watch("Asking the server", [])
    answer = _ask(url, name or model, question)

    dtype = options.dtype if options.dtype != "auto" else checkpoint.declared_dtype() or checkpoint.stored_dtype()
    settings = {"device": device, "memory": int(0.9 * inspect_device(torch.device(device)).free_bytes), "pillow": False}
    forced = answer.token_ids or tokenizer.encode(answer.text)
    with TemporaryDirectory(prefix="vergence-") as folder:
        settings |= {"forced_ids": forced, "trust_remote_code": options.trust_remote_code}
        reference = ReferenceRun(
            checkpoint, reference_options, question, (dtype, dtype), watch, Path(folder), **settings
        )

    pieces = tokenizer.pieces(forced)
    server = Side(
        "The server",
        forced,
        pieces,
        answer.prompt_tokens,
        None,
        answer.seconds,
        None,
        "",
        {"dtype": f"{dtype}, assumed"},
    )
    theirs = reference.side(tokenizer.pieces)
    same = answer.token_ids == theirs.token_ids if answer.token_ids else answer.text.strip() == theirs.text.strip()
    parting = None if same else first_difference(forced, theirs.token_ids)
    positions, worst = _positions(answer, reference, question, tokenizer, parting)
    prompt_fault = _prompt_fault(answer, reference.facts["prompt_token_ids"])
    stages = [Stage("tokens", float(bool(prompt_fault)), 0.0)] if answer.prompt_tokens is not None else []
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
        inputs=inputs_of(question),
    )


def _ask(url: str, model: str, question: Question) -> Answer:
    """Asks for all that a server might show, and for less each time that it refuses."""
    pictures = iter(question.pictures)

    def part(given: object) -> dict[str, Any]:
        if isinstance(given, str):
            return {"type": "text", "text": given}
        next(pictures).save(file := io.BytesIO(), "PNG", compress_level=1)
        return {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
        }

    messages = [{"role": turn.role, "content": list(map(part, turn.parts))} for turn in question.turns]
    body = {"model": model, "messages": messages, "max_tokens": question.max_tokens, "temperature": 0}
    headers = {"authorization": f"Bearer {key}"} if (key := os.environ.get(KEY_VARIABLE)) else {}
    base = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    try:
        for wishes in ({"logprobs": True, "return_token_ids": True}, {"logprobs": True}, {}):
            began = time.perf_counter()
            response = httpx.post(f"{base}/v1/chat/completions", json=body | wishes, headers=headers, timeout=_TIMEOUT)
            if response.status_code not in (400, 422):
                break
        if not response.is_success:
            hint = {401: f" Put its key in {KEY_VARIABLE}.", 404: " Check the address and --endpoint-model."}
            words = " ".join(response.text.split())[:300]
            raise ComparisonError(
                f"The server answered {response.status_code}: {words}{hint.get(response.status_code, '')}"
            )
        return _read(response.json(), time.perf_counter() - began)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ComparisonError(f"The server cannot be reached: {one_line(error)}. Check --endpoint.") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ComparisonError("The server's reply is not an OpenAI chat completion.") from error


def _read(reply: dict[str, Any], seconds: float) -> Answer:
    def numbers(values: Any, kind: type) -> Any:
        return list(map(kind, values)) if values else None

    choice, count = reply["choices"][0], (reply.get("usage") or {}).get("prompt_tokens")
    entries = (choice.get("logprobs") or {}).get("content") or []
    return Answer(
        text=str(choice["message"].get("content") or ""),
        seconds=seconds,
        prompt_tokens=int(count) if count else None,
        prompt_token_ids=numbers(reply.get("prompt_token_ids"), int),
        token_ids=numbers(choice.get("token_ids"), int),
        logprobs=numbers([entry["logprob"] for entry in entries], float),
    )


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
    if not np.isfinite(shown).all():
        raise ComparisonError("No verdict: transformers' logits are not finite. Try --reference-dtype bfloat16.")
    told = answer.logprobs if answer.logprobs and len(answer.logprobs) - len(forced) in (0, 1) else None
    positions, errors = [], []
    for index, token in enumerate(forced):
        scores, theirs = (
            penalised(wide[index], prompt + forced[:index], question.repetition_penalty),
            log_softmax(shown[index]),
        )
        # Text that was tokenised again may be split otherwise than the server split it: trust it only where they part.
        error = float(scores.max() - scores[token]) if answer.token_ids or index == parting else 0.0
        errors.append(max(error, abs(told[index] - log_softmax(wide[index])[token]) if told else 0.0))
        top = best(theirs, 5).tolist()
        candidates = [
            Candidate(n, tokenizer.spelling(n), told[index] if told and n == token else None, float(theirs[n]))
            for n in dict.fromkeys([*top, token])
        ]
        margin, shift = float(theirs[top[0]] - theirs[top[1]]), rounding_shift(wide[index], narrow[index])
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

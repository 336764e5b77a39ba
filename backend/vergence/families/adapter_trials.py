"""Tries a model of transformers' and its processor, to learn whether the adapter would serve it exactly.

Each trial raises `SetupError` with what the model does otherwise.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..errors import SetupError
from ..inputs.protocol import Size
from ..inputs.transformers_processor import TransformersProcessor, blank
from ..models.encoders.dry_run import DryRun, hollow
from ..models.encoders.transformers_tower import as_tensors, empty_model, fill, stub_language_model

_CPU, _DTYPE = torch.device("cpu"), torch.bfloat16
_SIZES = ((60, 90), (120, 50), (64, 64))
_UNREAD = ("mm_token_type_ids", "token_type_ids")  # some models pass these on, and no stock decoder reads them
_LOGIT = 40.0  # which any cap or scale would change


class Trial(NamedTuple):
    placeholders: frozenset[int]  # the tokens whose embeddings the model replaced
    peak_bytes: int
    read: frozenset[str]  # the stored tensors that it took
    caps_logits: bool


class _DecoderOutput(dict[str, Tensor]):
    """Read by name, by index or as a mapping, as models variously do. What it lacks is None."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self.get(name)

    def __missing__(self, index: int) -> Tensor:
        return list(self.values())[index]


class ModelTrials:
    def __init__(
        self, config: Any, processor: TransformersProcessor, plain_decoder: bool, logit_cap: float | None
    ) -> None:
        """A `plain_decoder` must be called as for a prompt of text. Logits may be capped at `logit_cap`."""
        self._capped = logit_cap * math.tanh(_LOGIT / logit_cap) if logit_cap else _LOGIT
        self._model, self._processor, self._plain = empty_model(config, _DTYPE), processor, plain_decoder
        self._weights = {name: hollow(tensor) for name, tensor in self._model.state_dict().items()}
        fill(self._model, self._weights, _CPU)

    def run(self, size: Size) -> Trial:
        inputs = self._processor.call(f"a{self._processor.token}b", [blank(size)])
        ids, calls, model = inputs["input_ids"][0], list[dict[str, Any]](), self._model

        def language_model(*args: Any, **kwargs: Any) -> Any:
            calls.append(kwargs)
            if any(one is not None for one in args) or not isinstance(
                embeddings := kwargs.get("inputs_embeds"), Tensor
            ):
                raise SetupError("it does not give its language model embeddings")
            return _DecoderOutput(last_hidden_state=embeddings[:, -1:])

        with torch.no_grad(), DryRun(self._weights.values()) as dry_run:
            stub_language_model(model, dry_run.follow, language_model)
            model.get_output_embeddings().forward = lambda hidden: torch.full((1, 1, 8), _LOGIT)
            logits = model(**as_tensors(inputs, _DTYPE, _CPU), use_cache=False).logits
        if len(calls) != 1 or dry_run.mixing:
            raise SetupError("it computes with the text's embeddings outside its language model")
        placeholders = _replaced(calls[0].pop("inputs_embeds"), ids)
        if self._plain:
            _require_a_plain_call(calls[0], len(ids))
        if not any(torch.allclose(logits, torch.tensor(value)) for value in (_LOGIT, self._capped)):
            raise SetupError("it changes the logits of its language model")
        read = frozenset(name for name, weight in self._weights.items() if dry_run.has_read(weight))
        return Trial(placeholders, dry_run.peak_bytes, read, bool((logits != _LOGIT).any()))


def _replaced(embeddings: Tensor, ids: np.ndarray) -> frozenset[int]:
    """The text's rows went in as ones, and a dry run makes zeros of the tower's."""
    if embeddings.shape[:2] != (1, len(ids)):
        raise SetupError("it gives its language model rows for which the prompt has no tokens")
    kept, replaced = ((embeddings[0] == value).all(1).numpy() for value in (1, 0))
    if not (replaced.any() and (kept | replaced).all()) or np.isin(ids[kept], ids[replaced]).any():
        raise SetupError("it does not simply put an image's rows in the place of its tokens")
    return frozenset(ids[replaced].tolist())


def _require_a_plain_call(arguments: dict[str, Any], length: int) -> None:
    for name in ("position_ids", "cache_position"):
        if (positions := arguments.pop(name, None)) is not None and (positions != torch.arange(length)).any():
            raise SetupError("an image's tokens have positions of their own")
    masks = arguments.pop("attention_mask", None)
    for mask in masks.values() if isinstance(masks, dict) else [masks]:
        if mask is not None and mask.ndim > 2:
            visible = mask if mask.dtype == torch.bool else mask == 0
            if visible.triu(1).any():
                raise SetupError("some of its tokens see later ones")
    for name, value in arguments.items():
        if name not in _UNREAD and any(isinstance(one, Tensor) for one in tree_leaves(value)):
            raise SetupError(f"it gives its language model more than embeddings: {name}")


def adds_bos(processor: TransformersProcessor) -> bool:
    """Raises unless the processor leaves a prompt's text as it is, but for a first BOS and for its pictures' tokens."""
    for text in ("Look:{}Now", "Look: {}\nNow"):
        if not _composes(processor, text, alone=True):
            raise SetupError("its processor changes the text around an image")
    plain, usual = (
        processor.call(f"a{processor.token}", [blank(_SIZES[0])], **settings)["input_ids"][0].tolist()
        for settings in ({"add_special_tokens": False}, {})
    )
    if usual not in (plain, [processor.tokenizer.bos_token_id, *plain]):
        raise SetupError("its processor adds tokens to a prompt")
    return usual != plain


def company(processor: TransformersProcessor) -> tuple[bool, str | None]:
    """Whether a picture gets other tokens beside others; and why a prompt can have only one, if that is so."""
    for alone in (True, False):
        try:
            if _composes(processor, "{}{}Look:{}", alone):
                return not alone, None
        except Exception:  # each has its own way to refuse
            return False, "its processor refuses several"
    return False, "its processor writes each one's tokens according to the others"


def _composes(processor: TransformersProcessor, text: str, alone: bool) -> bool:
    """Whether each picture's tokens, worked out on their own and put into the text, give the processor's prompt."""
    sizes, tokenizer = _SIZES[: text.count("{}")], processor.tokenizer
    theirs = processor.call(text.replace("{}", processor.token), list(map(blank, sizes)), add_special_tokens=False)
    spelled = (
        tokenizer.decode(processor.outline(size, alone).ids, clean_up_tokenization_spaces=False) for size in sizes
    )
    return theirs["input_ids"][0].tolist() == tokenizer.encode(text.format(*spelled), add_special_tokens=False)

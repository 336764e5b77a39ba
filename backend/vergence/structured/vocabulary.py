"""A checkpoint's tokens as llguidance needs them. Only their bytes count, so one way serves every tokenizer."""

from typing import Any, NamedTuple

from ..errors import RequestError
from ..inputs.text.tokenizer import Tokenizer
from .library import llguidance

# Where a grammar leaves one way to go on, such as the rest of a key, llguidance allows only the tokens that the
# tokenizer would have chosen. It finds them by byte-pair merging within these pieces, without calling back into Python.
_PIECES = r"</?[\w|]+>|[^\r\n\p{L}\p{N}<]?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}<]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+|<"
_SAMPLE = "total_price Street name Größe 发票号码"
# The mask of each of these classes of tokens is worked out once. Those up to 3, 6 and 16 characters, which
# llguidance lacks, halve the slowest masks: the ones near a string's maxLength.
_SLICES = [r"[\x20\x0A\x0D\x09]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (3, 6, 10, 16, 30, ""))]
_SPECIAL_MARK = b"\xff"  # llguidance's, and in no valid UTF-8


class GrammarVocabulary(NamedTuple):
    tokens: Any  # an LLTokenizer
    header: str  # Lark's options for every grammar


def grammar_vocabulary(tokenizer: Tokenizer, size: int) -> GrammarVocabulary:
    """`size` is the width of the logits. Control tokens, hidden ones and padding can never come in a reply."""
    ends = sorted(token for token in tokenizer.stop_ids if 0 <= token < size)
    if not ends:
        raise RequestError("This model has no stop token, so a constrained reply could not end.")
    unspelled = tokenizer.control_ids | tokenizer.stop_ids
    ids = [token for token in range(min(size, tokenizer.size)) if token not in unspelled]
    # Of two tokens that spell the same, the later stays: a sentencepiece vocabulary lists its raw bytes first.
    spellings = dict(zip(map(tokenizer.token_bytes, ids), ids, strict=True))
    for unfit in (b"", _SPECIAL_MARK, *map(str.encode, tokenizer.chat_format.hidden)):
        spellings.pop(unfit, None)
    tokens = llguidance().LLTokenizer.from_tiktoken(
        encoder=spellings, special_tokens={}, pattern=_PIECES, eos_token=ends, n_vocab=size, slices=_SLICES
    )
    # Where merging bytes does not give the tokenizer's own tokens, the model chooses among all spellings.
    has_bytes = all(bytes([byte]) in spellings for byte in _SAMPLE.encode())
    merges_alike = has_bytes and tokens.tokenize_str(_SAMPLE) == tokenizer.encode(_SAMPLE)
    return GrammarVocabulary(tokens, "" if merges_alike else '%llguidance {"no_forcing": true}\n')

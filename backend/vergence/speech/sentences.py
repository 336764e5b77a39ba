"""Cuts a streaming reply into the short sentences that the speech decoder takes, and spells out their symbols."""

import re
import unicodedata
from bisect import bisect_right
from itertools import accumulate

_LETTERS_A_SECOND = 15
_LONGEST = 180  # in letters, or some 12 seconds: half of what the decoder can say in one go
_HAN = "\u3400-\u9fff"
# The published demo also cuts at commas. An ASCII mark needs a space after it, so that 3.14 and 1,000 stay whole.
_END = re.compile(rf"[，。？！、；\n]|[,.?!;](?=[\"')\]*]{{0,3}}[\s{_HAN}])")
_LOOK_AHEAD = 5
_LINK = re.compile(r"\]\([^)]*\)")
_UNSPOKEN = re.compile(r"<unk>|<\|\w+\|>|\*\*+|^\s*[-*+>]\s")

# A sign, in English and in Chinese. The demo says them in Chinese always, and also inside words such as "well-known".
_SIGNS = {
    **dict.fromkeys((">=", "≥"), ("is at least", "大于等于")),
    **dict.fromkeys(("<=", "≤"), ("is at most", "小于等于")),
    **dict.fromkeys(("!=", "≠"), ("is not equal to", "不等于")),
    **dict.fromkeys(("==", "="), ("equals", "等于")),
    **dict.fromkeys(("*", "×"), ("times", "乘")),
    **dict.fromkeys(("/", "÷"), ("divided by", "除以")),
    **dict.fromkeys(("-", "−"), ("minus", "减")),
    "+": ("plus", "加"),
    ">": ("is greater than", "大于"),
    "<": ("is less than", "小于"),
}
_NAMES = {
    "sin": ("sine", "sine"),
    "cos": ("cosine", "cosine"),
    "tan": ("tangent", "tangent"),
    "log": ("logarithm", "logarithm"),
    "abs": ("the absolute value of", "绝对值"),
    "sqrt": ("the square root of", "根号"),
}
_SIGN = re.compile(rf"(?<=[\w)])( ?)({'|'.join(map(re.escape, _SIGNS))})( ?)(?=[-−]?[\w(])")
_NEGATIVE = re.compile(r"(?<![0-9A-Za-z)])[-−](?=\d)")
_POWER = re.compile(r"\^[({]?(\w+)[)}]?", re.ASCII)
_FUNCTION = re.compile(rf"(?<![A-Za-z])({'|'.join(_NAMES)})(?=[({{])")
_GREEK = re.compile("(?<![α-ω])[α-ρσ-ω](?![α-ω])")


class Sentences:
    """Where the text was cut into pieces makes no difference."""

    def __init__(self) -> None:
        self._text, self._chinese = "", False

    def push(self, text: str, last: bool = False) -> list[str]:
        """The sentences that `text` completes, as they are to be spoken."""
        self._text += text
        sentences = []
        while self._text:
            room = bisect_right(list(accumulate(map(_letters, self._text[:_LONGEST]))), _LONGEST)
            if (end := _END.search(self._text, 0, room + _LOOK_AHEAD)) and end.start() < room:
                stop, rest = end.span()
            elif len(self._text) > room + (0 if last else _LOOK_AHEAD):
                stop = rest = self._text.rfind(" ", 0, room) + 1 or room
            elif last:
                stop, rest = len(self._text.rstrip(",.?!;")), room
            else:
                break
            sentence, self._text = self._text[:stop], self._text[rest:]
            if re.search(f"[{_HAN}]|[A-Za-z]{{4}}", sentence):  # a bare formula keeps the language of the words before
                self._chinese = bool(re.search(f"[{_HAN}]", sentence))
            sentences.append(spoken(sentence, self._chinese))
        return [sentence for sentence in sentences if any(map(str.isalnum, sentence))]


def spoken(sentence: str, chinese: bool) -> str:
    """Without state tokens, Markdown and emoji, and with its mathematics in words."""
    text = _UNSPOKEN.sub(" ", _LINK.sub(" ", sentence))
    gap, equation = "" if chinese else " ", "=" in text

    def sign(match: re.Match[str]) -> str:
        before, after = match.string[match.start() - 1], match.string[match.end()]
        numbers = (before.isdigit() or before == ")") and (after.isdigit() or after == "(")
        if match[2] in "-/*" and not (equation or (numbers and (match[1] or match[2] == "*"))):
            return match[0]  # a hyphen, a date or emphasis
        return gap + _SIGNS[match[2]][chinese] + gap

    text = _POWER.sub(r"的\1次方" if chinese else r" to the power of \1", text)
    text = _FUNCTION.sub(lambda match: f" {_NAMES[match[1]][chinese]} ", text)
    text = _SIGN.sub(sign, _NEGATIVE.sub("负" if chinese else "minus ", text))
    text = _GREEK.sub(lambda match: f" {unicodedata.name(match[0]).split()[-1].lower()} ".replace("md", "mbd"), text)
    kept = (c if unicodedata.category(c)[0] in "LMN" or c in "'’.,:%$€£¥°&-/：" else " " for c in text)
    return " ".join("".join(kept).replace("\ufe0f", " ").split())


def seconds_to_say(sentence: str) -> float:
    """A rough guess."""
    return sum(map(_letters, sentence)) / _LETTERS_A_SECOND


def _letters(character: str) -> int:
    """How long it takes to say, in Latin letters."""
    return 4 if character.isdigit() else len(character.encode())

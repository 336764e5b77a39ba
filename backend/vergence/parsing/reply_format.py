"""The form that the reply to one prompt may take: thinking first, and then an answer or calls."""

from collections.abc import Mapping
from dataclasses import dataclass

from .call_formats import JSON_CALLS, CallFormat
from .lark import ANY_TEXT, ReplyGrammar, Rules, either, literal, too_large
from .parser import ReplyParser, Thinking
from .tools import Tool


@dataclass(frozen=True)
class Calls:
    tools: Mapping[str, Tool]
    own_format: CallFormat
    required: bool
    parallel: bool

    def format(self, answer: bool) -> CallFormat:
        """A format without a grammar gives way to JSON where one is needed."""
        return self.own_format if self.own_format.has_grammar or not self.constrained(answer) else JSON_CALLS

    def constrained(self, answer: bool) -> bool:
        return answer or self.required or not self.parallel or any(tool.strict for tool in self.tools.values())


@dataclass(frozen=True)
class ReplyFormat:
    """In both methods, `answer` is whether the request has a constraint of its own, such as a schema."""

    thinking: Thinking | None
    calls: Calls | None

    def parser(self, answer: bool = False) -> ReplyParser:
        if not (calls := self.calls):
            return ReplyParser(self.thinking)
        return ReplyParser(
            self.thinking, calls.format(answer), calls.tools, calls_anywhere=not (answer or calls.required)
        )

    def grammar(self, answer: bool) -> ReplyGrammar | None:
        """None if it adds nothing to the request's own constraint."""
        rules, calls = Rules(), self.calls
        if not calls:
            return rules.grammar(f"{self._thought(rules)} @answer") if answer else None
        if not calls.constrained(answer):
            return None
        form = calls.format(answer)
        try:
            body = rules.named("call", lambda: either([form.rule(tool, rules) for tool in calls.tools.values()]))
        except RecursionError:
            raise too_large() from None
        if not (answer or calls.required):  # any text, thinking included, in which an opening tag commits to a call
            call = f"{rules.until(form.opening)} {body}"
            return rules.grammar(f"({call})* {ANY_TEXT}" if calls.parallel else f"{call} | {ANY_TEXT}")
        more = f" ({literal(form.separator + form.opening)} {body})*" if calls.parallel else ""
        choices = [f"{literal(form.opening)} {body}{more}", *([] if calls.required else ["@answer"])]
        return rules.grammar(f"{self._thought(rules)} {either(choices)}")

    def _thought(self, rules: Rules) -> str:
        if not (thinking := self.thinking):
            return ""
        rest = f"{rules.until(thinking.closing)} {literal(thinking.gap) if thinking.gap else ''}"
        return rest if thinking.is_open else f"({literal(thinking.opening)} {rest})?"

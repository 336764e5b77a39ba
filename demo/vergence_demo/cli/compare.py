"""What `vergence compare` does once its flags are read."""

import logging
from pathlib import Path
from typing import Any

from vergence import Comparison, Options

log = logging.getLogger("vergence")


def reopen(paths: list[Path]) -> Comparison:
    first, *others = map(Comparison.load, paths)
    return first.against(others[0]) if others else first


def run_comparison(
    options: Options, messages: Any, reference_flags: tuple[Any, ...], endpoint: str | None, endpoint_model: str | None
) -> Comparison:
    from vergence import ReferenceOptions, compare_endpoint
    from vergence.comparison.question import reply_length

    from ..starting import start_engine

    reference, length, said = ReferenceOptions(*reference_flags), reply_length(options.max_new_tokens), set()

    def watch(status: str, tokens: list[int]) -> None:
        if not tokens and status not in said:
            said.add(status)
            log.info("%s...", status)

    if endpoint:
        return compare_endpoint(endpoint, endpoint_model, messages, options, reference, watch)
    with start_engine(options) as engine:
        return engine.compare(
            messages,
            max_tokens=length,
            reference=reference.model,
            reference_dtype=reference.dtype,
            reference_attention=reference.attention,
            reference_python=reference.python,
            watch=watch,
        )

"""What `vergence compare` does once its flags are read."""

import logging
from contextlib import closing
from pathlib import Path
from typing import Any

from vergence import Comparison
from vergence.options import Options

log = logging.getLogger("vergence")


def reopen(paths: list[Path]) -> Comparison:
    first, *others = map(Comparison.load, paths)
    return first.against(others[0]) if others else first


def run_comparison(
    options: Options, messages: Any, reference_flags: tuple[Any, ...], endpoint: str | None, endpoint_model: str | None
) -> Comparison:
    from vergence import Engine
    from vergence.comparison.endpoint import compare_endpoint
    from vergence.comparison.question import reply_length
    from vergence.comparison.reference_side import ReferenceOptions
    from vergence.comparison.run import compare_engine

    reference, length, said = ReferenceOptions(*reference_flags), reply_length(options.max_new_tokens), set()

    def watch(status: str, tokens: list[int]) -> None:
        if not tokens and status not in said:
            said.add(status)
            log.info("%s...", status)

    if endpoint:
        return compare_endpoint(endpoint, endpoint_model, messages, options, reference, watch)
    with closing(Engine.from_options(options)) as engine:
        return compare_engine(engine, messages, reference, length, watch=watch)

"""The `tune` command. The engine is imported only when it runs."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from vergence import Options, RequestError, read_schema

from ..progress import batch_progress
from .flags import with_engine_flags

_SAVED_START = '{"version": 1, "baseline": '


@with_engine_flags
def tune(
    options: Options,
    inputs: Annotated[list[Path], Argument(help="Pictures, documents or folders.")],
    prompt: Annotated[str, Option(help="The question, asked of each picture or page.")],
    tries: Annotated[
        list[str] | None,
        Option("--try", help="NAME=V1,V2 for max-pixels, dtype, vision-dtype, quantization or model; may be repeated."),
    ] = None,
    schema: Annotated[Path | None, Option(help="A JSON Schema. Answers are then scored field by field.")] = None,
    expected: Annotated[Path | None, Option(help="A CSV or JSONL with the right values, by id.")] = None,
    keep: Annotated[float, Option(help="The share of the baseline's score that a setting must keep.")] = 0.98,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    pages: Annotated[str | None, Option(help="Of each document, such as 1-3,7. Default: all.")] = None,
    max_tokens: Annotated[int | None, Option(help="The longest reply.")] = None,
    save: Annotated[Path | None, Option(help="Write the JSON here, and keep the answers beside it to resume.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Find the cheapest resolution, dtype, quantization or checkpoint that keeps your own answers."""
    asked: dict[str, Any] = {"tries": _tries(tries or []), "schema": read_schema(schema) if schema else None}
    if save and save.exists() and not (save.is_file() and save.read_bytes().startswith(_SAVED_START.encode())):
        raise RequestError(f"{save} exists, and is no earlier result. Name another file, or delete it.")
    asked |= {"system": system, "pages": pages, "max_tokens": max_tokens, "runs": save and f"{save}.runs"}

    import vergence

    from ..starting import start_engine

    with batch_progress() as show:
        asked |= {"expected": expected, "keep": keep, "start": start_engine, "watch": show}
        found = vergence.tune(options, inputs, prompt=prompt, **asked)
    text = json.dumps(found.to_dict())
    print(text if as_json else found)
    if save:
        try:
            save.write_text(f"{text}\n")
        except OSError as error:
            raise RequestError(f"{save} cannot be written: {error.strerror}.") from error
    raise typer.Exit(int(found.has_worse_model))


def _tries(given: list[str]) -> dict[str, list[Any]]:
    tries: dict[str, list[Any]] = {}
    for one in given or [""]:
        name, _, listed = one.partition("=")
        name, values = name.strip().replace("-", "_"), [value.strip() for value in listed.split(",")]
        if not all(values):
            raise RequestError(f"Say what to try, as in --try max-pixels=262144,1048576{f', not {one!r}' * bool(one)}.")
        tries.setdefault(name, []).extend(int(v) if name == "max_pixels" and v.isdecimal() else v for v in values)
    return tries

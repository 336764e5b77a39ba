"""The `batch` command. The engine is imported only when it runs."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from vergence import Options, RequestError, read_schema

from ..progress import batch_progress
from .flags import with_engine_flags

log = logging.getLogger("vergence")

_ERRORS_SHOWN = 10
_INTERRUPTED = 130


def _sampling(text: str) -> Any:
    return Option(help=text, rich_help_panel="Sampling")


@with_engine_flags
def batch(
    options: Options,
    inputs: Annotated[list[Path], Argument(help="Files, folders, or .jsonl files of OpenAI's batch requests.")],
    out: Annotated[Path, Option(help="The JSONL file for the records. Run again to resume.")],
    prompt: Annotated[str | None, Option(help="The question, asked of each picture or page.")] = None,
    schema: Annotated[Path | None, Option(help="A JSON Schema that each reply follows.")] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    pages: Annotated[str | None, Option(help="Of each document, such as 1-3,7. Default: all.")] = None,
    csv: Annotated[Path | None, Option(help="Also write a table, with a column for each field.")] = None,
    markdown: Annotated[Path | None, Option(help="Also write a Markdown file for each document, here.")] = None,
    reread_below: Annotated[
        float | None,
        Option(help="Read with --max-pixels first, and again with more where a field's confidence is under this."),
    ] = None,
    reread_pixels: Annotated[
        int | None, Option(help="The most pixels for that second reading. Default: the checkpoint's.")
    ] = None,
    concurrency: Annotated[
        int | None, Option(help="Items in an engine at once. Default: twice --max-batch-size; 8 on a CPU.")
    ] = None,
    ray: Annotated[str | None, Option(help="Run on the Ray cluster at this address, or at `auto`.")] = None,
    max_tokens: Annotated[int | None, _sampling("The longest reply.")] = None,
    temperature: Annotated[float | None, _sampling("Default: 0, which is greedy.")] = None,
    top_p: Annotated[float | None, _sampling("Draw from the likeliest tokens that add up to this.")] = None,
    top_k: Annotated[int | None, _sampling("Draw from so many of the likeliest tokens.")] = None,
    min_p: Annotated[float | None, _sampling("Leave out tokens under this share of the likeliest's odds.")] = None,
    repetition_penalty: Annotated[float | None, _sampling("Default: the checkpoint's.")] = None,
    presence_penalty: Annotated[float | None, _sampling("As in OpenAI's API.")] = None,
    frequency_penalty: Annotated[float | None, _sampling("As in OpenAI's API.")] = None,
    seed: Annotated[int | None, _sampling("Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, _sampling("A text that ends a reply; may be repeated.")] = None,
    reasoning_effort: Annotated[str | None, _sampling("For a model that thinks; none turns that off.")] = None,
    skip_special_tokens: Annotated[
        bool | None, _sampling("Hide all special tokens, or none. Default: only control tokens are hidden.")
    ] = None,
) -> None:
    """Ask the same of many pictures and pages, and write a record for each."""
    settings: dict[str, Any] = {
        **{"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k, "min_p": min_p},
        **{"repetition_penalty": repetition_penalty, "presence_penalty": presence_penalty, "seed": seed},
        **{"frequency_penalty": frequency_penalty, "stop": stop or None, "reasoning_effort": reasoning_effort},
        **{"skip_special_tokens": skip_special_tokens, "schema": read_schema(schema) if schema else None},
    }
    if reread_pixels is not None and (reread_below is None or reread_pixels < 1):
        raise RequestError("--reread-pixels takes a number of at least 1, and needs --reread-below.")
    if reread_below is not None:  # the engine is planned for the second reading
        settings["max_pixels"], options = options.max_pixels, replace(options, max_pixels=reread_pixels)

    from vergence import Batch

    from ..starting import start_engine

    job = Batch(
        options,
        inputs,
        prompt=prompt,
        system=system,
        pages=pages,
        reread_below=reread_below,
        concurrency=concurrency,
        out=out,
        csv=csv,
        markdown=markdown,
        ray=ray,
        start=start_engine,
        **settings,
    )
    try:
        with job, batch_progress() as show:
            for record in job:
                progress = job.progress
                if record.error and progress.failed <= _ERRORS_SHOWN:
                    log.info("%r: %s", record.id, record.error)
                show(progress)
    except KeyboardInterrupt:
        log.info("Interrupted. %s Run the same command to go on.", job.progress)
        raise typer.Exit(_INTERRUPTED) from None
    print(job.progress)
    if job.progress.cut_off:
        given = {"--max-tokens": max_tokens, "--max-new-tokens": options.max_new_tokens}
        flags = " and ".join(flag for flag, value in given.items() if value) or "--max-model-len"
        log.info("To read again only those that were cut off, run this with a higher %s.", flags)
    raise typer.Exit(1 if job.progress.failed else 0)

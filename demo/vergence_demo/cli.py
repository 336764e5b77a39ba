"""The command line. Each command imports what it needs, so that `--help` and a mistyped flag answer at once."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from vergence import RequestError, VergenceError
from vergence.options import Options

from .flags import with_engine_flags

COULD_NOT = 2
log = logging.getLogger("vergence")
app = typer.Typer(
    help="An inference engine for vision-language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command()
@with_engine_flags
def serve(
    options: Options,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 7860,
    served_model_name: Annotated[str | None, Option(help="The model's name in the API.")] = None,
    api_key: Annotated[str | None, Option(envvar="VERGENCE_API_KEY", help="The bearer token for the API.")] = None,
    auth: Annotated[
        str | None, Option(envvar="VERGENCE_AUTH", metavar="USER:PASSWORD", help="The page's login.")
    ] = None,
    root_path: Annotated[str, Option(help="The sub-path under which a reverse proxy serves us.")] = "",
    allow_media_host: Annotated[list[str] | None, Option(help="A host from which API clients may name images.")] = None,
    allow_media_folder: Annotated[list[Path] | None, Option(help="A folder in which they may name images.")] = None,
    page: Annotated[bool, Option(help="Without the page, Gradio is not loaded.")] = True,
    open_browser: Annotated[bool, Option("--open", help="Open the page in a browser once it is ready.")] = False,
) -> None:
    """Serve the page and the HTTP API on one port."""
    from vergence.ranks.cluster import Cluster, run_agent

    cluster = Cluster.from_environment()
    if cluster:
        cluster.check(options.tp)
    if cluster and cluster.rank:
        run_agent(cluster)
        return

    from .site import Site

    media = (tuple(allow_media_host or ()), tuple(allow_media_folder or ()))
    site = Site(host, port, served_model_name, api_key, auth, root_path, *media, page)

    from .server import serve_until_stopped

    serve_until_stopped(options, site, cluster, open_browser)


@app.command()
@with_engine_flags
def chat(
    options: Options,
    prompt: Annotated[str, Option(help="The question.")],
    image: Annotated[list[str] | None, Option(help="A file or a web address; may be repeated.")] = None,
    audio: Annotated[Path | None, Option(help="For a model that takes audio.")] = None,
    video: Annotated[Path | None, Option(help="For a model that takes video.")] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy. Default: the checkpoint's.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
) -> None:
    """Stream one answer to standard output."""
    from vergence.media.images import open_image
    from vergence.media.sources import Access, read_source

    if audio or video:
        raise RequestError(f"The supported models take text and images, not {'audio' if audio else 'video'}.")
    pictures = []
    for source in image or []:  # a slip should show now, not after the model has loaded
        try:
            pictures.append(read_source(source, Access()))
            open_image(pictures[-1])
        except RequestError as error:
            raise RequestError(f"The image {source[:200]} {error}") from error
    messages = [{"role": "system", "content": system}] if system else []

    from vergence.core import Core

    core = Core(options)
    try:
        sampling = core.sampling({"temperature": temperature, "seed": seed})
        prepared = core.prompter.chat([*messages, {"role": "user", "content": [*pictures, prompt]}], Access())
        for notice in prepared.notices:
            log.info("%s", notice)
        for piece in core.submit(prepared, sampling):
            print(piece.text, end="\n" if piece.reply else "", flush=True)
    finally:
        core.close()


@app.command()
@with_engine_flags
def bench(
    options: Options,
    row: Annotated[list[str] | None, Option(help="Measure only this row; may be repeated.")] = None,
    reference: Annotated[bool, Option(help="Also measure transformers.")] = True,
    repeats: Annotated[int, Option(min=1, help="Each figure is the median of this many runs.")] = 3,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Measure speed and memory, beside transformers and the hardware's limit."""
    from .bench.report import measure, print_table

    report = measure(options, row or [], reference, repeats)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_table(report)


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        sys.exit(app(arguments, prog_name="vergence", standalone_mode=False) or 0)
    except VergenceError as error:
        message = str(error)
    except typer.Abort:
        sys.exit(130)
    except Exception as error:
        if not hasattr(error, "format_message"):  # a usage error; Typer's releases keep that class in different places
            raise
        message = error.format_message()
    if message:
        print(f"Error: {message}", file=sys.stderr)
    sys.exit(COULD_NOT)

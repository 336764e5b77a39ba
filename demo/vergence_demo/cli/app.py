"""The command line. Each command imports what it needs, so that `--help` and a mistyped flag answer at once."""

import json
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from vergence import Options, RequestError, VergenceError

from .bench import bench
from .chat import Film, Images, Recording, System, chat, question
from .checkpoints import check, prepare
from .flags import with_engine_flags

COULD_NOT = 2
log = logging.getLogger("vergence")
app = typer.Typer(
    help="An inference engine for vision-language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

ReferenceModel = Annotated[str | None, Option(help="Another checkpoint for transformers' side of a comparison.")]
ReferencePython = Annotated[str | None, Option(help="The interpreter in which transformers runs.")]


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
    operator: Annotated[
        str | None,
        Option(envvar="VERGENCE_OPERATOR", metavar="USER:PASSWORD", help="The login that may change the engine."),
    ] = None,
    root_path: Annotated[str, Option(help="The sub-path under which a reverse proxy serves us.")] = "",
    allow_media_host: Annotated[list[str] | None, Option(help="A host from which API clients may name images.")] = None,
    allow_media_folder: Annotated[list[Path] | None, Option(help="A folder in which they may name images.")] = None,
    reference: ReferenceModel = None,
    reference_python: ReferencePython = None,
    page: Annotated[bool, Option(help="Without the page, Gradio is not loaded.")] = True,
    open_browser: Annotated[bool, Option("--open", help="Open the page in a browser once it is ready.")] = False,
) -> None:
    """Serve the page and the HTTP API on one port."""
    from vergence import Cluster, run_agent

    cluster = Cluster.from_environment()
    if cluster:
        cluster.check(options.tp)
    if cluster and cluster.rank:
        run_agent(cluster)
        return

    from ..site import Site

    media = (tuple(allow_media_host or ()), tuple(allow_media_folder or ()))
    site = Site(
        host, port, served_model_name, api_key, auth, root_path, *media, page, reference, reference_python, operator
    )

    from ..server import serve_until_stopped

    serve_until_stopped(options, site, cluster, open_browser)


app.command()(chat)
app.command()(check)
app.command()(prepare)


@app.command()
@with_engine_flags
def compare(
    options: Options,
    prompt: Annotated[str | None, Option(help="The question.")] = None,
    image: Images = None,
    audio: Recording = None,
    video: Film = None,
    system: System = None,
    reference: ReferenceModel = None,
    reference_dtype: Annotated[str, Option(help="transformers' dtype. Default: the engine's.")] = "auto",
    reference_attention: Annotated[str, Option(help="auto, sdpa, eager or flash-attn.")] = "auto",
    reference_python: ReferencePython = None,
    endpoint: Annotated[str | None, Option(help="An OpenAI-compatible server, in the engine's place.")] = None,
    endpoint_model: Annotated[str | None, Option(help="The model's name there. Default: --model.")] = None,
    save: Annotated[Path | None, Option(help="Write the comparison to this new file.")] = None,
    saved: Annotated[
        list[Path] | None, Option(help="Show a saved comparison; twice, set two against each other.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of Markdown.")] = False,
) -> None:
    """Set the engine against transformers, and name the stage where they part. Exit status 1 for a mismatch."""
    from .compare import reopen, run_comparison

    if save and (save.exists() or not save.parent.is_dir()):
        raise RequestError(f"--save {save} must be a new file in an existing folder.")
    if endpoint_model and not endpoint:
        raise RequestError("--endpoint-model needs --endpoint.")
    reference_flags = (reference, reference_dtype, reference_attention, reference_python)
    if saved:
        asks = prompt or image or audio or video or system or endpoint
        asks_for_a_run = asks or reference_flags != (None, "auto", "auto", None)
        if asks_for_a_run or options != Options() or len(saved) > 2:
            raise RequestError("--saved takes one or two files, and no flags but --json and --save.")
        comparison = reopen(saved)
    elif prompt is None and audio is None:
        raise RequestError("Give --prompt, or --saved with a file.")
    else:
        messages = question(system, image, prompt, audio, video)
        comparison = run_comparison(options, messages, reference_flags, endpoint, endpoint_model)
    print(json.dumps(comparison.to_json(), indent=2) if as_json else comparison.to_markdown())
    if save:
        comparison.save(save)
    raise typer.Exit(int(comparison.verdict == "mismatch"))


app.command()(bench)


class _ToStandardError(logging.Handler):
    """To whatever that is at the moment: a progress bar takes it over, to print lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            sys.stderr.write(f"{self.format(record)}\n")
            sys.stderr.flush()


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log.addHandler(_ToStandardError())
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

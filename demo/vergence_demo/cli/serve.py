"""The `serve` command."""

import logging
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vergence import Options, SetupError

from ..site import Site, labelled_keys
from .flags import ReferenceModel, ReferencePython, Version, with_engine_flags

_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")


@with_engine_flags
def serve(
    options: Options,
    checkpoint: Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 7860,
    served_model_name: Annotated[str | None, Option(help="The model's name in the API.")] = None,
    api_key: Annotated[
        list[str] | None, Option(help="A bearer token for the API; may be repeated. Default: $VERGENCE_API_KEY.")
    ] = None,
    api_key_file: Annotated[Path | None, Option(help="More keys: on each line a label for the log, and a key.")] = None,
    auth: Annotated[
        str | None, Option(envvar="VERGENCE_AUTH", metavar="USER:PASSWORD", help="The page's login.")
    ] = None,
    operator: Annotated[
        str | None,
        Option(envvar="VERGENCE_OPERATOR", metavar="USER:PASSWORD", help="The login that may change the engine."),
    ] = None,
    root_path: Annotated[str, Option(help="The sub-path under which a reverse proxy serves us.")] = "",
    allow_origin: Annotated[list[str] | None, Option(help="A site whose pages may call the API, or * for all.")] = None,
    allow_media_host: Annotated[list[str] | None, Option(help="A host from which API clients may name images.")] = None,
    allow_media_folder: Annotated[list[Path] | None, Option(help="A folder in which they may name images.")] = None,
    drain_timeout: Annotated[float, Option(help="Seconds that open requests get to finish after SIGTERM.")] = 30,
    log_level: Annotated[str, Option(help="debug, info, warning or error. info has a line for each request.")] = "info",
    reference: ReferenceModel = None,
    reference_python: ReferencePython = None,
    page: Annotated[bool, Option(help="Without the page, Gradio is not loaded.")] = True,
    open_browser: Annotated[bool, Option("--open", help="Open the page in a browser once it is ready.")] = False,
    version: Version = False,
) -> None:
    """Serve the page and the HTTP API on one port."""
    if checkpoint is not None:
        if options.model not in (None, checkpoint):
            raise SetupError(f"Two models are named: {checkpoint} and --model {options.model}. Give one.")
        options = Options.parse(**vars(options) | {"model": checkpoint})
    if log_level.lower() not in _LOG_LEVELS:
        raise SetupError(f"Unknown --log-level {log_level!r}. Choose one of: {', '.join(_LOG_LEVELS)}.")
    logging.getLogger("vergence").setLevel(log_level.upper())

    from vergence import Cluster, run_agent

    cluster = Cluster.from_environment()
    if cluster:
        cluster.check(options.tp)
    if cluster and cluster.rank:
        run_agent(cluster)
        return

    # Not Typer's `envvar`, which would split one key at its spaces into several weaker ones.
    keys = api_key or list(filter(None, [os.environ.get("VERGENCE_API_KEY")]))
    site = Site(
        host=host,
        port=port,
        served_model_name=served_model_name,
        api_keys=labelled_keys(keys, api_key_file),
        auth=auth,
        operator=operator,
        root_path=root_path,
        origins=tuple(origin.lower().rstrip("/") for origin in allow_origin or ()),
        media_hosts=tuple(allow_media_host or ()),
        media_folders=tuple(allow_media_folder or ()),
        drain_seconds=drain_timeout,
        page=page,
        reference=reference,
        reference_python=reference_python,
    )

    from ..server import serve_until_stopped

    serve_until_stopped(options, site, cluster, open_browser)

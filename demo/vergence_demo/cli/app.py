"""The command line. Each command imports what it needs, so that `--help` and a mistyped flag answer at once."""

import logging
import os
import sys
from contextlib import suppress

import typer

from vergence import VergenceError

from .batch import batch
from .bench import bench
from .chat import chat
from .checkpoints import check, prepare
from .compare import compare
from .flags import Version
from .serve import serve
from .tune import tune

COULD_NOT = 2
log = logging.getLogger("vergence")
app = typer.Typer(
    help="An inference engine for vision-language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.callback()
def _before_any_command(version: Version = False) -> None:
    pass


for command in (serve, chat, batch, tune, check, prepare, compare, bench):
    app.command()(command)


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

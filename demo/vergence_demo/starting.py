"""How every command starts its engine."""

import logging

from vergence import Cluster, Engine, Options
from vergence_ckpt import refuse_faults

from .progress import progress_bar

log = logging.getLogger("vergence")


def start_engine(options: Options, cluster: Cluster | None = None) -> Engine:
    """A faulty checkpoint is refused with all that `check` finds, each with its remedy."""
    warnings: list[logging.LogRecord] = []  # held back, so that they do not bury the cause of a failed start

    def hold(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING:
            warnings.append(record)
        return record.levelno != logging.WARNING

    log.addFilter(hold)
    try:
        refuse_faults(options)
    finally:
        log.removeFilter(hold)
    with progress_bar(lines=0) as progress:
        engine = Engine.from_options(options, cluster, progress)
    for record in warnings:
        log.handle(record)
    return engine

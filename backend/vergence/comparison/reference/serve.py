"""Takes jobs as lines of JSON on standard input, and answers in lines of JSON. It ends when its input does."""

import gc
import json
import os
import sys
import threading
import time
from queue import SimpleQueue
from typing import Any


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not land among the answers
    jobs: SimpleQueue[dict[str, Any]] = SimpleQueue()
    writing, busy = threading.Lock(), threading.Event()

    def emit(**event: Any) -> None:
        with writing:
            print(json.dumps(event, default=str), file=answers, flush=True)

    def ask(**event: Any) -> dict[str, Any]:
        emit(**event)
        return jobs.get()

    def listen() -> None:
        for line in sys.stdin:
            jobs.put(json.loads(line))
        os._exit(0)

    def beat() -> None:  # gives the other side its chances to cancel
        while busy.wait():
            emit()
            time.sleep(0.5)

    for task in (listen, beat):
        threading.Thread(target=task, daemon=True).start()
    while True:
        job = jobs.get()
        busy.set()
        try:
            from .job import run_job

            emit(done=run_job(job, emit, ask))
        except Exception as error:
            emit(failed=f"{type(error).__name__}: {error}")
        busy.clear()
        gc.collect()

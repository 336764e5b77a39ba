"""What every tab works with."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import gradio as gr
from fastapi import APIRouter
from starlette.requests import Request

from vergence import Lease

from ..gate import OPERATOR_LOGIN
from ..host import Host
from ..site import Site
from .files import Files
from .jobs import Jobs, Result, on_thread
from .news import Topic

OPERATORS = "operators"  # the owner of the jobs that every operator sees


@dataclass(frozen=True)
class Shared:
    host: Host
    site: Site
    files: Files
    jobs: Jobs
    topics: dict[str, Topic]
    routes: APIRouter  # under /page
    blocks: gr.Blocks

    @property
    def model_name(self) -> str:
        name = self.host.engine.info.model.name
        return (self.site.served_model_name if name == self.host.first_model else None) or name

    def how_to_operate(self) -> str:
        """For a visitor, as HTML."""
        if self.site.operator:
            return f'<a href="{self.site.prefix}{OPERATOR_LOGIN}">Log in as the operator</a>.'
        return "Open the page on the server itself, or start it with <code>--operator USER:PASSWORD</code>."

    async def within_budget(self, request: Request, work: Callable[[Lease], Result]) -> Result:
        """Runs work on the host's memory budget, and cancels it if the browser leaves. The body must have been read."""

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            lease.cancel()

        with self.host.engine.host_memory.lease() as lease:
            watching = asyncio.create_task(watch())
            try:
                return await on_thread(lambda: work(lease))
            finally:
                watching.cancel()

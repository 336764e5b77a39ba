"""Turns a parsed body into a job for the engine. Reading, limits and queueing are in `intake`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from vergence import Access, Engine, Prompt, Sampling

from ..site import Site
from .errors import UnknownModel
from .formats import ChatFormat, CompletionFormat, Format, Json
from .schemas import ChatRequest, CompletionRequest, Generation
from .spoken import SpokenFormat, Transcripts


@dataclass(frozen=True)
class Job:
    prompts: list[Callable[..., Prompt]]  # each prepares one, given `lease=`
    choices: int  # for each prompt
    sampling: Sampling
    form: Format
    speak: bool = False


class Translator:
    def __init__(self, site: Site) -> None:
        self._site, self._access = site, Access(site.media_hosts, site.media_folders)
        self._transcripts = Transcripts()

    def model_name(self, engine: Engine) -> str:
        return self._site.served_model_name or engine.info.model.name

    def chat(self, engine: Engine, body: Json) -> Job:
        request = ChatRequest.parse(body)
        sampling, name = self._sampling(engine, request), self.model_name(engine)
        form = ChatFormat(request, name, engine.tokenizer)
        if encoding := request.audio_format():
            engine.info.model.check_speaks("modalities")
            form = SpokenFormat(self._transcripts, encoding, request, name, engine.tokenizer)
        messages, pixels = self._transcripts.as_text(request.conversation()), request.mm_processor_kwargs.model_dump()
        prompt = functools.partial(engine.prepare, messages, **pixels, access=self._access)
        return Job([prompt], request.n, sampling, form, speak=encoding is not None)

    def completion(self, engine: Engine, body: Json) -> Job:
        request = CompletionRequest.parse(body)
        sampling, form = (
            self._sampling(engine, request),
            CompletionFormat(request, self.model_name(engine), engine.tokenizer),
        )
        prompts = request.prompts()
        return Job([functools.partial(engine.prepare_completion, one) for one in prompts], request.n, sampling, form)

    def _sampling(self, engine: Engine, request: Generation) -> Sampling:
        if request.model not in (None, name := self.model_name(engine), engine.info.model.name):
            raise UnknownModel(f"This server runs {name!r}, not {request.model!r:.100}.", "model")
        return engine.sampling(request.settings())

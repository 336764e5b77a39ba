"""Turns a parsed body into a job for the engine, or into its answer. Reading, limits and queueing are in `intake`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from vergence import Access, Engine, Lease, Prompt, RequestError, Sampling

from ..site import Site
from .errors import UnknownModel
from .formats import ChatFormat, CompletionFormat, Format
from .responses_format import ResponsesFormat
from .responses_request import AsChat, ResponsesRequest
from .schemas import (
    AnswerFields,
    Body,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    Json,
    TokenizeRequest,
    refusal,
)
from .spoken import SpokenFormat, Transcripts

_LISTED_TOKEN_BYTES = 256  # its id and its spelling, as objects and as JSON


@dataclass(frozen=True)
class Job:
    prompts: list[Callable[..., Prompt]]  # each prepares one, given `lease=`
    choices: int  # for each prompt
    sampling: Sampling
    form: Format
    speak: bool = False
    notices: list[str] = field(default_factory=list)


class Translator:
    """Each route's method runs on the request's own thread, so it may wait for memory, or take a while."""

    def __init__(self, site: Site) -> None:
        self._site, self._access = site, Access(site.media_hosts, site.media_folders)
        self._transcripts = Transcripts()

    def model_name(self, engine: Engine) -> str:
        return self._site.served_model_name or engine.info.model.name

    def chat(self, engine: Engine, body: Json, lease: Lease) -> Job:
        request = ChatRequest.parse(body)
        name = self._served(engine, request)
        if not (encoding := request.audio_format()):
            return self._chat_job(engine, request, ChatFormat(request, name, engine.tokenizer))
        engine.info.model.check_speaks("modalities")
        form = SpokenFormat(self._transcripts, encoding, request, name, engine.tokenizer)
        return replace(self._chat_job(engine, request, form), speak=True)

    def responses(self, engine: Engine, body: Json, lease: Lease) -> Job:
        asked = ResponsesRequest.parse(body)
        name, chat = self._served(engine, asked), AsChat(asked)
        job = self._chat_job(
            engine, chat.request, ResponsesFormat(chat.request, name, engine.tokenizer, asked.repeated())
        )
        (prepare_chat,) = job.prompts

        def prepare(lease: Lease) -> Prompt:
            try:
                return prepare_chat(lease=lease)
            except RequestError as error:
                raise chat.renamed(error) from None

        return replace(job, prompts=[prepare])

    def completion(self, engine: Engine, body: Json, lease: Lease) -> Job:
        request = CompletionRequest.parse(body)
        form = CompletionFormat(request, self._served(engine, request), engine.tokenizer)
        prepare = functools.partial(engine.prepare_completion, **request.values_of(AnswerFields))
        prompts: list[Callable[..., Prompt]] = [functools.partial(prepare, one) for one in request.prompts()]
        return Job(prompts, request.n, engine.sampling(request.settings()), form)

    def tokenize(self, engine: Engine, body: Json, lease: Lease) -> Json:
        request = TokenizeRequest.parse(body)
        self._served(engine, request)
        if isinstance(given := request.conversation(), str):
            if needless := [name for name, value in request.options().items() if value]:
                raise refusal(dict.fromkeys(needless, "It goes with messages, not with prompt."))
            ids = engine.tokenize(given, request.add_special_tokens is not False, lease=lease)
        elif request.add_special_tokens:
            raise refusal({"add_special_tokens": "It goes with prompt. For messages, the template decides."})
        else:
            ids = self._preparer(engine, given, request.options())(lease=lease).token_ids
        lease.reserve(_LISTED_TOKEN_BYTES * len(ids))
        spellings = list(map(functools.cache(engine.tokenizer.spelling), ids)) if request.return_token_strs else None
        return {"count": len(ids), "max_model_len": engine.info.max_length, "tokens": ids, "token_strs": spellings}

    def detokenize(self, engine: Engine, body: Json, lease: Lease) -> Json:
        request = DetokenizeRequest.parse(body)
        self._served(engine, request)
        with lease.scratch(size := _LISTED_TOKEN_BYTES * len(request.tokens), keep=size):
            return {"prompt": engine.detokenize(request.tokens)}

    def _chat_job(self, engine: Engine, request: ChatRequest, form: Format) -> Job:
        prepare = self._preparer(engine, request.conversation(), request.options())
        lacks_boxes = request.boxes and not engine.info.model.grounds
        notices = ["This model does not write boxes, so there are none."] * lacks_boxes
        return Job([prepare], request.n, engine.sampling(request.settings()), form, notices=notices)

    def _preparer(self, engine: Engine, messages: object, options: Json) -> Callable[..., Prompt]:
        return functools.partial(engine.prepare, self._transcripts.as_text(messages), **options, access=self._access)

    def _served(self, engine: Engine, request: Body) -> str:
        """The model's name, if the request is for it."""
        if request.model not in (None, name := self.model_name(engine), engine.info.model.name):
            raise UnknownModel(f"This server runs {name!r}, not {request.model!r:.100}.", "model")
        return name

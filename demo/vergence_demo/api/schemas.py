"""The request bodies. They check field names and types; the engine checks values, messages, schemas and tools."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, ValidationError, model_validator

from vergence import RequestError

Json = dict[str, Any]

MOST_CHOICES = 128
MOST_NAMED = 50  # fields of one object, in a refusal
_VOICES = ("default", "vita", "alloy")  # OpenAI's clients must name one, and its examples name the last
_AUDIO_FORMATS = ("wav", "pcm16")

# Fields that say who asks, or how OpenAI should bill, cache or keep the request. No value of theirs changes an answer.
_INERT = {
    *("user", "metadata", "safety_identifier", "service_tier", "store", "include_obfuscation", "cache_control"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "summary", "generate_summary"),
}
# For a route that lacks the field: the values that ask for nothing. Clients send these unprompted.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "suffix": ("",),
    "n": (1,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "background": (False,),
    "truncation": ("disabled",),
}
STATELESS = "This server stores nothing: send the whole conversation, and its files, with each request."
_REMEDIES = {
    **dict.fromkeys(("functions", "function_call"), "Use tools and tool_choice."),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), "Use structured_outputs."),
    **dict.fromkeys(("previous_response_id", "conversation", "background"), STATELESS),
}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _what_is_asked(cls, given: Any) -> Any:
        """Leaves out nulls and whatever asks for nothing, and all unknown fields but as many as a refusal names."""
        if not isinstance(given, dict):
            return given
        known, asked, unknown = cls.model_fields, {}, 0
        for name, value in given.items():
            if value is None or (name not in known and (name in _INERT or value in _NEUTRAL.get(name, ()))):
                continue
            unknown += name not in known
            if name in known or unknown <= MOST_NAMED:
                asked[name] = value
        return asked

    def values_of(self, group: type["Strict"]) -> Json:
        """The fields that this inherits from `group`, as keywords for the engine."""
        return {name: getattr(self, name) for name in group.model_fields}


class Body(Strict):
    model: str | None = None

    @classmethod
    def parse(cls, body: Json) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            faults = {
                ".".join(map(str, fault["loc"]))[:100]: None if fault["type"] == "extra_forbidden" else fault["msg"]
                for fault in error.errors(include_input=False, include_url=False)
            }
        raise refusal(faults)


def refusal(faults: Mapping[str, str | None]) -> RequestError:
    """One error for all the fields at fault. Each comes with its cause, or with None if it is not supported."""
    sentences = []
    if unsupported := [name for name, cause in faults.items() if cause is None]:
        *some, last = unsupported
        sentences.append(f"{', '.join(some)} and {last} are not supported." if some else f"{last} is not supported.")
        sentences += dict.fromkeys(_REMEDIES[name] for name in unsupported if name in _REMEDIES)
    sentences += [f"{name}: {cause.removesuffix('.')}." for name, cause in faults.items() if cause]
    field = re.sub(r"\.\d+$", "", next(iter(unsupported or faults)))  # a list's entry is no field
    return RequestError(" ".join(sentences), field)


class SamplingFields(Strict):
    """Those that are left out come from the checkpoint's generation config."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: SkipValidation[dict[str, float] | None] = Field(None, description="From -100 to 100, by token id.")
    seed: int | None = None
    min_tokens: int | None = None
    stop: SkipValidation[str | list[str] | None] = None
    stop_token_ids: SkipValidation[list[int] | None] = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool | None = Field(None, description="Left out, only control tokens are hidden.")
    confidence: bool = Field(False, description="For a reply in JSON: a number from 0 to 1 for each of its values.")
    draft: str | None = Field(None, description="`off` drafts no tokens, and `prediction` only from that.")


class AnswerFields(Strict):
    response_format: Json | None = Field(None, description="Its `type` is `text`, `json_object` or `json_schema`.")
    structured_outputs: Json | None = Field(None, description="One of `json`, `regex`, `choice` and `grammar`.")
    prediction: Json | None = Field(None, description="The `content` that the reply is expected to follow.")


class TemplateFields(Strict):
    tools: list[Any] | None = Field(None, description="Functions that the model may call.")
    tool_choice: SkipValidation[str | Json | None] = Field(None, description="`auto`, `none`, `required`, or a tool.")
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = Field(None, description="`none` turns thinking off, where the template can.")
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = Field(None, description="The reply goes on from the last message.")
    add_generation_prompt: bool | None = None


class StreamOptions(Strict):
    include_usage: bool = False


class MediaOptions(Strict):
    min_pixels: int | None = None
    max_pixels: int | None = None
    fps: float | None = Field(default=None, description="Frames to take from each second of a video.")


class AudioOptions(Strict):
    voice: Any = Field(default="default", description=f"The model's one voice answers to {', '.join(_VOICES)}.")
    format: str = Field(default="wav", description="`wav` or `pcm16`: 16 bits, mono, 24 kHz.")


class Generation(SamplingFields, AnswerFields, Body):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    echo: bool = Field(False, description="The reply starts with the text that it continues.")
    prompt_logprobs: int | None = Field(None, description="How many of the likeliest tokens to list in the prompt.")
    return_token_ids: bool = False

    def longest_reply(self) -> int | None:
        lengths = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(lengths) > 1:
            raise RequestError("max_tokens and max_completion_tokens disagree; give one.", "max_completion_tokens")
        return next(iter(lengths), None)

    def settings(self) -> Json:
        """For `Engine.sampling`."""
        own = {"max_tokens": self.longest_reply(), "prompt_logprobs": self.prompt_logprobs}
        return self.values_of(SamplingFields) | own


class Conversation(TemplateFields):
    messages: list[Any] | None = Field(
        None,
        description="OpenAI's messages, with `text`, `image_url`, `video_url`, `input_audio` and `file` parts. "
        "Images and videos are `data:` URLs in base64. "
        "`min_pixels` and `max_pixels` may stand inside `image_url` or beside it.",
        examples=[[{"role": "user", "content": "Hello"}]],
    )
    prompt: str | None = Field(None, description="One user message, in place of `messages`.")
    mm_processor_kwargs: MediaOptions = MediaOptions()

    def conversation(self) -> list[Any] | str:
        given = [one for one in (self.messages, self.prompt) if one is not None]
        if len(given) != 1:
            raise RequestError("Give either messages or prompt.", "messages")
        return given[0]

    def options(self) -> Json:
        """For `Engine.prepare`."""
        media = self.mm_processor_kwargs.model_dump(exclude_none=True)
        return self.values_of(TemplateFields) | {"mm_processor_kwargs": media or None}


class ChatRequest(Generation, Conversation):
    modalities: list[Literal["text", "audio"]] = Field(
        ["text"], max_length=2, description="With `audio`, the reply is also spoken."
    )
    audio: AudioOptions = AudioOptions()
    logprobs: bool | None = None
    top_logprobs: int | None = None
    boxes: bool = Field(False, description="The boxes that the reply names, in the pixels of the file that was sent.")

    def settings(self) -> Json:
        return super().settings() | {"logprobs": self.logprobs, "top_logprobs": self.top_logprobs}

    def options(self) -> Json:
        return super().options() | self.values_of(AnswerFields)

    def audio_format(self) -> str | None:
        """None for a reply in text alone."""
        if "audio" not in self.modalities:
            if "audio" in self.model_fields_set:
                raise RequestError('audio needs modalities to be ["text", "audio"].', "audio")
            return None
        for name, known in (("voice", _VOICES), ("format", _AUDIO_FORMATS)):
            if (given := getattr(self.audio, name)) not in known:
                message = f"audio.{name} {given!r:.60} is not supported. Choose one of: {', '.join(known)}."
                raise RequestError(message, f"audio.{name}")
        if self.n > 1:
            raise RequestError("n must be 1 for a spoken reply.", "n")
        return self.audio.format


class CompletionRequest(Generation):
    prompt: SkipValidation[str | list[Any]] = Field(
        description="Text or token ids to continue, with no chat template; or a list of them."
    )
    logprobs: int | None = Field(None, description="How many of the likeliest tokens to list at each position.")

    def only_scores(self) -> bool:
        """It asks about the prompt, and for no reply."""
        return self.longest_reply() == 0 and (self.echo or self.prompt_logprobs is not None)

    def settings(self) -> Json:
        settings = super().settings() | {"logprobs": self.logprobs is not None, "top_logprobs": self.logprobs}
        if self.echo and self.logprobs is not None:
            settings["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        return settings | {"max_tokens": 1} if self.only_scores() else settings  # a token that is never shown

    def prompts(self) -> list[str | list[int]]:
        def is_one(prompt: Any) -> bool:
            return isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt))

        prompts: list[Any] = [*self.prompt] if isinstance(self.prompt, list) else []
        prompts = prompts if prompts and not is_one(prompts) else [self.prompt]
        if len(prompts) * self.n > MOST_CHOICES:
            raise RequestError(f"Prompts times n must not exceed {MOST_CHOICES}.", "prompt")
        if not all(map(is_one, prompts)):
            raise RequestError("prompt must be a string, a list of token ids, or a list of those.", "prompt")
        return prompts


class TokenizeRequest(Conversation, Body):
    prompt: str | None = Field(None, description="Text as /v1/completions would take it, in place of `messages`.")
    add_special_tokens: bool | None = Field(None, description="Whether `prompt` gets the model's BOS; by default, yes.")
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    tokens: Annotated[list[int], Field(fail_fast=True)]

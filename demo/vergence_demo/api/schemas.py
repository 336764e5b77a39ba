"""The request bodies. They check types and field names; the engine checks values and messages."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from vergence import RequestError

MOST_CHOICES = 128
_VOICES = ("default", "vita", "alloy")  # OpenAI's clients must name one, and its examples name the last
_AUDIO_FORMATS = ("wav", "pcm16")
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # they say who asks, not what
# Fields that we lack, with the values that ask for nothing. Clients send these unprompted.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "min_p": (0,),
}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class StreamOptions(Strict):
    include_usage: bool | None = None


class PixelLimits(Strict):
    min_pixels: int | None = None
    max_pixels: int | None = None


class AudioOptions(Strict):
    voice: Any = Field(default="default", description=f"The model's one voice answers to {', '.join(_VOICES)}.")
    format: str = Field(default="wav", description="`wav` or `pcm16`: 16 bits, mono, 24 kHz.")


class Generation(Strict):
    """Sampling fields that are left out come from the checkpoint's generation config."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool | None = Field(None, description="Left out, only control tokens are hidden.")
    return_token_ids: bool = False

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        given = {
            name: value
            for name, value in body.items()
            if value is not None and name not in _LABELS and value not in _NEUTRAL.get(name, ())
        }
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            unknown = first["type"] == "extra_forbidden"
            name = ".".join(map(str, first["loc"] if unknown else first["loc"][:1]))[:100]
            raise RequestError(f"{name} is not supported." if unknown else f"{name}: {first['msg']}.", name) from error

    def settings(self) -> dict[str, Any]:
        """For the engine."""
        lengths = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(lengths) > 1:
            raise RequestError("max_tokens and max_completion_tokens disagree; give one.", "max_completion_tokens")
        names = ("temperature", "top_p", "top_k", "seed", "stop", "stop_token_ids", "ignore_eos", "skip_special_tokens")
        penalties = ("repetition_penalty", "presence_penalty", "frequency_penalty")
        return {name: getattr(self, name) for name in names + penalties} | {"max_tokens": next(iter(lengths), None)}


class ChatRequest(Generation):
    messages: list[Any] | None = Field(
        None,
        description="OpenAI's messages, with `text`, `image_url`, `video_url` and `input_audio` parts. "
        "Images and videos are `data:` URLs in base64. "
        "`min_pixels` and `max_pixels` may stand inside `image_url` or beside it.",
        examples=[[{"role": "user", "content": "Hello"}]],
    )
    prompt: str | None = Field(None, description="One user message, in place of `messages`.")
    mm_processor_kwargs: PixelLimits = PixelLimits()
    modalities: list[Literal["text", "audio"]] = Field(["text"], description="With `audio`, the reply is also spoken.")
    audio: AudioOptions = AudioOptions()
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"logprobs": self.logprobs, "top_logprobs": self.top_logprobs}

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

    def conversation(self) -> list[Any] | str | None:
        if (self.messages is None) == (self.prompt is None):
            raise RequestError("Give either messages or prompt.", "messages")
        return self.prompt if self.messages is None else self.messages


class CompletionRequest(Generation):
    prompt: str | list[Any] = Field(
        description="Text or token ids to continue, with no chat template; or a list of them."
    )
    logprobs: int | None = Field(None, description="How many of the likeliest tokens to list at each position.")

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"logprobs": self.logprobs is not None, "top_logprobs": self.logprobs}

    def prompts(self) -> list[str | list[int]]:
        def is_one(prompt: Any) -> bool:
            return isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt))

        prompts = [self.prompt] if is_one(self.prompt) else list(self.prompt)
        if len(prompts) * self.n > MOST_CHOICES:
            raise RequestError(f"Prompts times n must not exceed {MOST_CHOICES}.", "prompt")
        if not all(map(is_one, prompts)):
            raise RequestError("prompt must be a string, a list of token ids, or a list of those.", "prompt")
        return prompts

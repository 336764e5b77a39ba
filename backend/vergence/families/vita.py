"""VITA-1.5: Qwen2.5 with InternVL's vision tower and an audio encoder. Licensed for research and education only."""

from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

import numpy as np
from PIL import Image, ImageOps

from ..checkpoint import Checkpoint, Fields
from ..errors import SetupError
from ..inputs.text.chat_format import VIEW, ChatFormat, Template, with_media_on_lines
from ..inputs.text.messages import Turn, media_of
from ..inputs.vision import Footage, ImagePlan, PixelRange, VideoPlan, evenly_spaced
from ..models.decoder.spec import DecoderNames
from ..models.encoders.vision_spec import Merger
from . import configs
from .family import Architecture, Family, OwnCode
from .internvl import TileProcessor, intern_vit, intern_vit_names
from .qwen import QWEN_CONTROLS
from .vita_audio import ORIGINAL_CONFIG, audio_spec, train_yaml
from .vita_demo import demo_files, is_demo_copy

_PUBLISHED_TOWER = "InternViT-300M-448px"
_PUBLISHED_TOWER_CONFIG = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_hidden_layers": 24,
}
_FEWEST_FRAMES, _MOST_FRAMES = 4, 16
_THINNEST_FRAME = 8

# Tencent's system prompts, which the model was trained with.
_SYSTEM = (
    "You are an AI robot and your name is VITA. \n"
    "- You are a multimodal large language model developed by the open source community. "
    "Your aim is to be helpful, honest and harmless. \n"
    "- You support the ability to communicate fluently and answer user questions in multiple languages of the "
    "user's choice. \n"
    "- If the user corrects the wrong answer you generated, you will apologize and discuss the correct answer with "
    "the user."
)
_SEEING = (
    " \n- You must answer the question strictly according to the content of the {0} given by the user, and it is "
    "strictly forbidden to answer the question without the content of the {0}. Please note that you are seeing the "
    "{0}, not the {1}."
)
_AFTER_TYPING, _AFTER_SPEECH, _AFTER_NOISE = "☜", "☞", "☟"  # every answer starts with one of these


def describe(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    config.require(mm_projector_type="mlp2x_gelu", use_s2=False, audio_prompt_finetune=False, vision_feature_layer=-1)
    text = config.overlaid(config.section("text_config"))
    tied = text.get("tie_word_embeddings", bool, False)
    decoder = configs.llama_like(text, theta=10_000.0, eps=1e-6, qkv_bias=True, tied=tied, has_window_switch=True)
    # The published code drops the rows that the tokenizer has no token for.
    added = checkpoint.fields("tokenizer_config.json", optional=True).section("added_tokens_decoder").values
    used = min(decoder.vocabulary, max((int(key) + 1 for key in added if key.isdecimal()), default=decoder.vocabulary))
    decoder = replace(decoder, vocabulary=used, spare_rows=decoder.vocabulary - used)
    spec = intern_vit(vision_config(checkpoint), Merger(2, (decoder.width,) * 2, input_scale=0.5))
    names = intern_vit_names("model.vision_tower.vision_tower", ("model.mm_projector.0", "model.mm_projector.2"))
    vision, audio = VitaProcessor(spec, names, config), audio_spec(checkpoint, decoder.width)
    return Family("VITA-1.5", decoder, DecoderNames(body="model."), VitaChat(), vision, audio, speaks=True)


def vision_config(checkpoint: Checkpoint) -> Fields:
    """The published config.json only names the tower's own repository, or a folder with a copy of it."""
    if (nested := checkpoint.config.section("vision_config")).values:
        return nested
    named = Path(checkpoint.config.get("mm_vision_tower", str)).expanduser()
    for folder in (named, Path(named.name), Path("..", named.name)):
        if checkpoint.has(file := str(folder / "config.json")):
            return checkpoint.fields(file)
    if named.name != _PUBLISHED_TOWER:
        raise SetupError(
            f"config.json: the mm_vision_tower {named} is not a folder with a config.json.", "Correct the path."
        )
    return Fields(_PUBLISHED_TOWER_CONFIG, _PUBLISHED_TOWER)


def _side_folders(checkpoint: Checkpoint) -> dict[str, Path]:
    checkpoint.fetch(["audio-encoder*/global_cmvn"])  # which only the demo reads
    folders = {}
    if (tower := Path(vision_config(checkpoint).file)).name == "config.json":
        folders[tower.parent.name] = checkpoint.path(str(tower)).parent
    if audio := train_yaml(checkpoint):
        folders[audio.parent.name if audio.parent.name.startswith("audio-encoder") else "audio-encoder"] = audio.parent
    return folders


_PACKAGES = "transformers==4.44.2 timm==0.9.10 torchaudio einops decord six"
ARCHITECTURES = [
    Architecture(
        "vita-Qwen2",
        "VITA-1.5",
        describe,
        own_code=lambda checkpoint: OwnCode("VITA-1.5", _PACKAGES, "github.com/VITA-MLLM/VITA"),
        side_folders=_side_folders,
        demo_files=lambda checkpoint, family, read: demo_files(checkpoint, family, vision_config(checkpoint), read),
        is_demo_copy=is_demo_copy,
        original_config=ORIGINAL_CONFIG,
    )
]


class VitaChat(ChatFormat):
    own_format, tokenizer_class, penalises_prompt = True, "Qwen2Tokenizer", False
    stop_tokens = ("<|im_end|>", "<|endoftext|>", "<|im_start|>")
    generation_prompt = "<|im_start|>assistant\n"
    reserved, text_marks = QWEN_CONTROLS, ("<image>", "<audio>")
    hidden = MappingProxyType(
        {_AFTER_TYPING: "", _AFTER_SPEECH: "", _AFTER_NOISE: "The model took the recording for noise, not a request."}
    )

    def write(self, turns: list[Turn], template: Template) -> str:
        kinds = {part.kind for part in media_of(turns)}
        if turns[0].role != "system":
            seen = ("video", "image") if "video" in kinds else ("image", "video") if "image" in kinds else None
            turns = [Turn("system", [_SYSTEM + (_SEEING.format(*seen) if seen else "")]), *turns]
        text, state = "", _AFTER_TYPING
        for turn in turns:
            said = with_media_on_lines(turn)
            if turn.role == "assistant" and said[:1] not in self.hidden:  # readers never saw it, so it is put back
                said = (state if said else _AFTER_NOISE) + said
            state = _AFTER_SPEECH if any(part.kind == "audio" for part in media_of([turn])) else _AFTER_TYPING
            text += f"<|im_start|>{turn.role}\n{said}<|im_end|>\n"
        return text + self.generation_prompt


class VitaProcessor(TileProcessor):
    placeholder = video_placeholder = -200  # no token stands for an image; the published code writes this id

    def plan_video(
        self, video: Footage, pixels: PixelRange, tokens: int, most_frames: int, fps: float | None = None
    ) -> VideoPlan:
        seconds = evenly_spaced(video, fps)
        count = min(max(len(seconds), _FEWEST_FRAMES), _MOST_FRAMES, most_frames)
        indices = [seconds[index] for index in np.linspace(0, len(seconds) - 1, count, dtype=int)]
        width, height = (int(self.tile * side / min(video.size)) for side in video.size)
        return VideoPlan(indices, self.planned([(width, height)], [self.smallest_view]), VIEW * count)

    def cut_frame(self, frame: Image.Image, plan: ImagePlan) -> list[Image.Image]:
        """The square in the middle."""
        width, height = plan.resizes[0]
        if max(width, height) > _THINNEST_FRAME * self.tile:  # without enlarging all that is cut away
            return [ImageOps.fit(frame, self.smallest_view, self.filter)]
        left, top = (width - self.tile) // 2, (height - self.tile) // 2
        return [self.resized(frame, (width, height)).crop((left, top, left + self.tile, top + self.tile))]

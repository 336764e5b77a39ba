"""How each family's published code is asked."""

import builtins
import importlib.util
import sys
import typing
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

from .model import Job, words_of
from .own_code import OwnCode

_NO_CUT = 10**9  # for the lengths at which the code silently cuts a prompt


def _system_and_rest(turns: list[dict[str, Any]]) -> tuple[str | None, list[dict[str, Any]]]:
    return (words_of(turns[0]), turns[1:]) if turns[0]["role"] == "system" else (None, turns)


def _marked(turn: dict[str, Any], marks: Iterator[str]) -> str:
    """A turn as one string, with the next of `marks` for each part that is not text."""
    first, *others = turn["around"]
    return first + "".join(next(marks) + text for text in others)


class MiniCPMV2(OwnCode):
    decoder_name, tower_name = "llm", "vpm.patch_embed"

    def _ask(self, widest: bool) -> None:
        self.model.config.update(self.job["image_settings"])
        turns = [{"role": turn["role"], "content": words_of(turn, "\n")} for turn in self.job["turns"]]
        picture = next(iter(self.pictures), None)
        self.model.chat(picture, turns, None, self.tokenizer, sampling=False, max_inp_length=_NO_CUT)


class MiniCPMV26(OwnCode):
    decoder_name, tower_name = "llm", "vpm"

    def views(self) -> list[np.ndarray]:
        """Its tower takes each view as a strip of patches, padded to the longest."""
        views = []
        for strip, (rows, columns) in zip(super().views(), self._grids(), strict=True):
            patch = len(strip)
            grid = strip[:, : rows * columns * patch].reshape(patch, rows, columns * patch, 3)
            views.append(grid.swapaxes(0, 1).reshape(rows * patch, columns * patch, 3))
        return views

    def in_order(self, rows: np.ndarray) -> np.ndarray:
        grids = self._grids()
        return np.concatenate([view[: h * w] for view, (h, w) in zip(np.split(rows, len(grids)), grids, strict=True)])

    def _grids(self) -> list[list[int]]:
        return [grid for _, kwargs in self._tower_calls for grid in kwargs["tgt_sizes"].tolist()]

    def _build(self) -> Any:
        vars(builtins)["List"] = typing.List  # noqa: UP006 (its resampler counts on torch to export this name)
        return super()._build()

    def _ask(self, widest: bool) -> None:
        system, turns = _system_and_rest(self.job["turns"])
        pictures = iter(self.pictures)

        def content(part: dict[str, str]) -> list[Any]:
            if part["type"] == "text":
                return [part["text"]]
            return list(pictures) if part["type"] == "video" else [next(pictures)]

        messages = [
            {"role": turn["role"], "content": [one for part in turn["content"] for one in content(part)]}
            for turn in turns
        ]
        settings = {"sampling": False, "max_inp_length": _NO_CUT, "system_prompt": system or ""}
        self.model.chat(None, messages, self.tokenizer, **settings, **self.job["image_settings"])


class InternVL(OwnCode):
    """Its checkpoint has no code to cut tiles, so the job brings them."""

    decoder_name, tower_name = "language_model", "vision_model"

    def _build(self) -> Any:
        model = self._load(transformers.AutoModel, torch.float32, use_flash_attn=False)
        table = model.language_model.get_input_embeddings()
        model.mlp1.register_forward_hook(lambda _, __, rows: rows.to(table.weight.dtype))
        return model

    def _ask(self, widest: bool) -> None:
        system, turns = _system_and_rest(self.job["turns"])
        if system is not None:
            self.model.system_message = system
        if [turn["role"] for turn in turns] != ["user", "assistant"] * (len(turns) // 2) + ["user"]:
            raise ValueError("its chat() takes turns that alternate between the user and the assistant")
        *earlier, question = (_marked(turn, repeat("<image>")) for turn in turns)
        tiles = [torch.from_numpy(np.load(path)) for path in self.job["tiles"]]
        self.model.chat(
            self.tokenizer,
            torch.cat(tiles).to(self.device) if tiles else None,
            question,
            {},
            history=list(zip(earlier[::2], earlier[1::2], strict=True)),
            num_patches_list=list(map(len, tiles)),
        )


class Vita(OwnCode):
    """Its code is a repository, not a part of the checkpoint, and has no `chat`. We take the steps of its demo."""

    decoder_name, tower_name = "", "model.vision_tower"
    _IMAGE, _AUDIO = -200, -500
    _features: torch.Tensor | None = None

    def audio_features(self) -> torch.Tensor | None:
        return self._features

    def _build(self) -> Any:
        if not importlib.util.find_spec("xformers"):  # imported for a tower that this model does not use
            sys.modules["xformers"] = sys.modules["xformers.ops"] = mock.Mock(__spec__=None)
        model = self._load(importlib.import_module("vita.model").VITAQwen2ForCausalLM, torch.float32)
        model.config.tokenizer_model_max_length = None
        model.resize_token_embeddings(len(self.tokenizer))
        for module in model.modules():
            if getattr(module, "use_flash_attn", False):  # which has no kernel for the wider run
                module.use_flash_attn = False
            if getattr(module, "transformer_dynamic_chunks", False):
                module.transformer_dynamic_chunks, module.chunk_size = False, -1  # nor the fixed chunks of streaming
                if self.job["sound"]:
                    self.habits.append("Audio mask: its own code draws one at random. Here both attended fully.")
        return model

    def _ask(self, widest: bool) -> None:
        groups = [self.pictures] if self.job["video"] else list(map(self._tiles, self.pictures))
        tokenise = importlib.import_module("vita.util.mm_utils").tokenizer_image_audio_token
        self._marked_ids = tokenise(self._prompt(list(map(len, groups))), self.tokenizer)

        # It insists on both kinds of media, and discards what the prompt has no mark for.
        tiles = [tile for group in groups for tile in group]
        pixels = self.model.process_images(tiles, self.model.config) if tiles else torch.zeros(1, 3, 448, 448)
        self._features, self._sound_tokens = self._process_audio(widest) if self.job["sound"] else (None, 0)
        features = torch.zeros(400, 80) if self._features is None else self._features
        audios = {"audios": features, "lengths": len(features), "lengths_for_llm": self._sound_tokens}
        self.model.generate(
            torch.tensor([self._marked_ids], device=self.device),
            images=pixels.to(self.device, torch.float64),  # it casts the tower's output back to this type
            audios={name: torch.as_tensor(value, device=self.device)[None] for name, value in audios.items()},
        )

    def _prompt(self, views: list[int]) -> str:
        system, turns = _system_and_rest(self.job["turns"])
        conversation = importlib.import_module("vita.conversation").conv_templates["qwen2p5_instruct"].copy()
        if system is not None:
            conversation.system = [system] * 3  # for images, for video, and for neither
        counts, said = iter(views), ""
        kinds = [part["type"] for turn in turns for part in turn["content"] if part["type"] != "text"]
        marks = ("<audio>" if kind == "audio" else "<image>" * next(counts) for kind in kinds)
        for turn in turns:
            state, said = "☞" if "<audio>" in said else "☜", _marked(turn, marks)
            if turn["role"] == "assistant" and not said.startswith(("☜", "☞", "☟")):  # its demo's history keeps these
                said = state + said if said else "☟"
            conversation.append_message(turn["role"], said)
        conversation.append_message("assistant", None)
        return conversation.get_prompt("video" if self.job["video"] else "image" if views else "lang")

    def _tiles(self, picture: Any) -> list[Any]:
        cut = importlib.import_module("vita.util.data_utils_video_audio_neg_patch").dynamic_preprocess
        return cut(picture, image_size=448, use_thumbnail=True, **{"max_num": 12} | self.job["image_settings"])[0]

    def _process_audio(self, widest: bool) -> tuple[torch.Tensor, int]:
        """Its own resampling and filter bank, on our samples and with the engine's dither."""
        audio, sound = importlib.import_module("torchaudio"), self.job["sound"]
        processor, dtype = self.model.get_audio_encoder().audio_processor, torch.float64 if widest else torch.float32
        processor.dataset_conf["fbank_conf"]["dither"] = sound["dither"]
        samples, noise = torch.from_numpy(np.load(sound["samples"])), np.random.default_rng(sound["seed"])
        with ExitStack() as patches:
            for owner, name, stand_in in (
                (audio, "load", lambda _: (samples[None].to(dtype), sound["rate"])),
                (audio.transforms, "Resample", partial(audio.transforms.Resample, dtype=dtype if widest else None)),
                (torch, "randn", lambda shape, **_: torch.from_numpy(noise.standard_normal(shape)).to(dtype)),
            ):
                patches.enter_context(mock.patch.object(owner, name, stand_in))
            patches.callback(torch.set_default_dtype, torch.float32)
            torch.set_default_dtype(dtype)  # that of the mel filters
            return processor.process("")

    def _prompt_ids(self, embedded: list[int], length: int) -> list[int]:
        """Each mark stands for many rows."""
        per_view = (length - len(embedded) - self._sound_tokens) // max(self._marked_ids.count(self._IMAGE), 1)
        rows = {self._IMAGE: per_view, self._AUDIO: self._sound_tokens}
        return [token for token in self._marked_ids for _ in range(rows.get(token, 1))]


def own_code(job: Job) -> OwnCode:
    references: dict[str, Any] = {
        "MiniCPM-V 2": MiniCPMV2,
        "MiniCPM-V 2.6": MiniCPMV26,
        "InternVL2": InternVL,
        "VITA-1.5": Vita,
    }
    return references[job["own_code"]](job)

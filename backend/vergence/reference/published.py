"""How each family's published code is asked."""

import builtins
import importlib.util
import sys
import typing
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

from .own_code import OwnCode
from .speaker import Job, words_of

_NO_CUT = 10**9  # for the lengths at which the code silently cuts a prompt


def _system_and_rest(turns: list[dict[str, Any]]) -> tuple[str | None, list[dict[str, Any]]]:
    return (words_of(turns[0]), turns[1:]) if turns[0]["role"] == "system" else (None, turns)


class MiniCPMV2(OwnCode):
    decoder_name, tower_name = "llm", "vpm.patch_embed"

    def _ask(self, widest: bool) -> None:
        self.model.config.update(self.job["image_settings"])
        turns = [{"role": turn["role"], "content": words_of(turn)} for turn in self.job["turns"]]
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
        return self._load(transformers.AutoModel, torch.float32, use_flash_attn=False)

    def _ask(self, widest: bool) -> None:
        system, turns = _system_and_rest(self.job["turns"])
        if system is not None:
            self.model.system_message = system
        if [turn["role"] for turn in turns] != ["user", "assistant"] * (len(turns) // 2) + ["user"]:
            raise ValueError("its chat() takes turns that alternate between the user and the assistant")
        *earlier, question = (words_of(turn, image="<image>\n") for turn in turns)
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

    def audio_features(self) -> np.ndarray | None:
        return np.concatenate([features.double() for features in self._features]) if self._features else None

    def _build(self) -> Any:
        if not importlib.util.find_spec("xformers"):  # imported for a tower that this model does not use
            sys.modules["xformers"] = sys.modules["xformers.ops"] = mock.Mock(__spec__=None)
        model = self._load(importlib.import_module("vita.model").VITAQwen2ForCausalLM, torch.float32)
        model.config.tokenizer_model_max_length = None
        for module in model.modules():
            if getattr(module, "use_flash_attn", False):  # which has no kernel for the wider run
                module.use_flash_attn = False
            if getattr(module, "transformer_dynamic_chunks", False):
                module.transformer_dynamic_chunks = False
                if self.job["sounds"]:
                    self.habits.append("Audio mask: its own code draws one at random. Here both attended fully.")
        return model

    def _ask(self, widest: bool) -> None:
        system, turns = _system_and_rest(self.job["turns"])
        conversation = importlib.import_module("vita.conversation").conv_templates["qwen2p5_instruct"].copy()
        if system is not None:
            conversation.system = [system] * 3
        tiles = [self.pictures] if self.job["video"] else list(map(self._tiles, self.pictures))
        upcoming = iter(tiles)
        for turn in turns:
            seen = sum(len(next(upcoming)) for part in turn["content"] if part["type"] in ("image", "video"))
            conversation.append_message(
                turn["role"], "<image>" * seen + "\n" * bool(seen) + words_of(turn, audio="<audio>")
            )
        conversation.append_message("assistant", None)
        prompt = conversation.get_prompt("video" if self.job["video"] else "image" if tiles else "lang")
        self._marked = importlib.import_module("vita.util.mm_utils").tokenizer_image_audio_token(prompt, self.tokenizer)

        # It insists on both kinds of media, and discards what the prompt has no mark for.
        flat = [tile for group in tiles for tile in group]
        pixels = self.model.process_images(flat, self.model.config) if flat else torch.zeros(1, 3, 448, 448)
        heard = [self._hear(path, rate, widest) for path, rate in self.job["sounds"]]
        self._features, self._sound_tokens = [one[0] for one in heard], [one[1] for one in heard]
        features = self._features or [torch.zeros(400, 80)]
        audios = {
            "audios": torch.nn.utils.rnn.pad_sequence(features, batch_first=True),
            "lengths": torch.tensor(list(map(len, features))),
            "lengths_for_llm": torch.tensor(self._sound_tokens or [0]),
        }
        self.model.generate(
            torch.tensor([self._marked], device=self.device),
            images=pixels.to(self.device, torch.float64),  # it casts the tower's output back to this type
            audios={name: value.to(self.device) for name, value in audios.items()},
        )

    def _tiles(self, picture: Any) -> list[Any]:
        cut = importlib.import_module("vita.util.data_utils_video_audio_neg_patch").dynamic_preprocess
        return cut(picture, image_size=448, use_thumbnail=True, **self.job["image_settings"])[0]

    def _hear(self, path: str, rate: int, widest: bool) -> tuple[torch.Tensor, int]:
        """Its own resampling and filter bank, on our samples and with no dither."""
        kaldi = importlib.import_module("torchaudio.compliance.kaldi")
        bank, samples = kaldi.fbank, torch.from_numpy(np.load(path))[None]

        def quiet_bank(waveform: torch.Tensor, **settings: Any) -> torch.Tensor:
            return bank(waveform.double() if widest else waveform, **settings | {"dither": 0.0})

        with mock.patch("torchaudio.load", lambda _: (samples, rate)), mock.patch.object(kaldi, "fbank", quiet_bank):
            return self.model.get_audio_encoder().audio_processor.process(path)

    def _prompt_ids(self, embedded: list[int], length: int) -> list[int]:
        """Its marks are no tokens, so they take the engine's placeholders."""
        views, sounds, ids = self._marked.count(self._IMAGE), iter(self._sound_tokens), []
        per_view = (length - len(embedded) - sum(self._sound_tokens)) // max(views, 1)
        for token in self._marked:
            if token == self._IMAGE:
                ids += [self.job["placeholders"]["image"]] * per_view
            else:
                ids += [self.job["placeholders"]["audio"]] * next(sounds) if token == self._AUDIO else [token]
        return ids


def own_code(job: Job) -> OwnCode:
    speakers: dict[str, Any] = {
        "MiniCPM-V 2": MiniCPMV2,
        "MiniCPM-V 2.6": MiniCPMV26,
        "InternVL2": InternVL,
        "VITA-1.5": Vita,
    }
    return speakers[job["own_code"]](job)

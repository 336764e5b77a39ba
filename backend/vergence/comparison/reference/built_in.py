"""A model that transformers has a class for. Its own processor prepares the request, and we read back what it did."""

import functools
from contextlib import nullcontext
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from .model import NEWER, Job, ReferenceModel, words_of


class BuiltIn(ReferenceModel):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._processor = transformers.AutoProcessor.from_pretrained(
            job["folder"], trust_remote_code=job["trust_remote_code"]
        )
        sees = hasattr(self._processor, "image_processor")
        if self.pictures and not sees:
            raise ValueError("this checkpoint's processor takes no images")
        self._has_template = bool(job["chat_template"] or getattr(self._processor, "chat_template", None))
        self._text = self._render(job["turns"])
        if self.pictures:
            self._settle_resizing()
        self._tensors = self._process(job["image_settings"])
        if job["most_pixels"] and self._ignored_the_limits():
            self._insist()
        self.prompt_ids = self._tensors["input_ids"][0].tolist()

        names = ("AutoModelForImageTextToText", "AutoModelForVision2Seq") if sees else ("AutoModelForCausalLM",)
        loader = next(getattr(transformers, name) for name in names if hasattr(transformers, name))
        stored = getattr(torch, job["stored_dtype"])
        self.model = self.decoder = self._load(loader, stored)
        if (loaded := self.model.dtype) != stored:
            self.notes.append(f"transformers ignored the dtype it was given, and loaded {loaded}; it was recast.")

    def generate(self, streamer: Any) -> None:
        self.model.generate(**self._followed_by([]), streamer=streamer)

    def forward(self, reply: list[int], widest: bool) -> Tensor:
        return self.model(**self._followed_by(reply), use_cache=False).logits[0]

    def views(self) -> list[np.ndarray]:
        if not self.pictures or self.job["adapted"]:  # whose processors each lay pixels out in their own way
            return []
        name = "pixel_values_videos" if "pixel_values_videos" in self._tensors else "pixel_values"
        values = self._tensors[name].float()
        if not (grids := self._grids()):
            return [view.permute(1, 2, 0).numpy() for view in values.reshape(-1, *values.shape[-3:])]
        patch, merge, views = self._imager.patch_size, self._imager.merge_size, []
        for (rows, columns), patches in zip(grids, values.split([h * w for h, w in grids]), strict=True):
            split = patches.view(rows // merge, columns // merge, merge, merge, 3, -1, patch, patch)
            frames = split.permute(5, 0, 2, 6, 1, 3, 7, 4).reshape(-1, rows * patch, columns * patch, 3).numpy()
            views.append(frames if self.job["video"] else frames[0])
        return views

    def in_encoder(self, name: str) -> bool:
        return not f"{name}.".startswith(self._language_model) if self.job["adapted"] else super().in_encoder(name)

    @functools.cached_property
    def _language_model(self) -> tuple[str, ...]:
        parts = (self.model.get_decoder(), self.model.get_output_embeddings())
        return tuple(f"{name}." for name, module in self.model.named_modules() if module in parts)

    @property
    def _imager(self) -> Any:
        return self._processor.video_processor if self.job["video"] else self._processor.image_processor

    def _grids(self) -> list[tuple[int, int]]:
        """Each view's rows and columns of patches, where the views are packed end to end."""
        grids = self._tensors.get("video_grid_thw", self._tensors.get("image_grid_thw", torch.empty(0)))
        return [(rows, columns) for times, rows, columns in grids.tolist() for _ in range(times)]

    def _followed_by(self, tokens: list[int]) -> dict[str, Any]:
        more, longer = torch.tensor([tokens], dtype=torch.long), dict(self._tensors)
        longer["input_ids"] = torch.cat((longer["input_ids"], more), dim=1)
        for name, value in (("attention_mask", 1), ("mm_token_type_ids", 0), ("token_type_ids", 0)):
            if name in longer:
                longer[name] = torch.cat((longer[name], torch.full_like(more, value)), dim=1)
        if self.job["adapted"]:  # not every tower casts its pixels
            dtype = next(weight.dtype for name, weight in self.model.named_parameters() if self.in_encoder(name))
            longer = dict(transformers.BatchFeature(longer).to(dtype))
        return {name: value.to(self.device) if isinstance(value, Tensor) else value for name, value in longer.items()}

    def _render(self, turns: list[dict[str, Any]]) -> str:
        if not self._has_template:
            return "\n".join(map(words_of, turns))

        def rendered(video: dict[str, str]) -> str:
            def content(turn: dict[str, Any]) -> object:
                parts = [video if part["type"] == "video" else part for part in turn["content"]]
                return words_of(turn) if turn["is_string"] else parts

            given = [{"role": turn["role"], "content": content(turn)} for turn in turns]
            return self._processor.apply_chat_template(
                given, chat_template=self.job["chat_template"], add_generation_prompt=True, tokenize=False
            )

        text = rendered({"type": "video"})
        if self.job["video"] and self._processor.video_token not in text:  # not every template knows video
            return rendered({"type": "text", "text": self._processor.video_token})
        return text

    def _settle_resizing(self) -> None:
        self.mean_and_std = [list(getattr(self._imager, name, None) or ()) for name in ("image_mean", "image_std")]
        if not any(
            "Torchvision" in kind.__name__ or kind.__name__.endswith("Fast") for kind in type(self._imager).mro()
        ):
            return
        if not self.job["pillow"]:
            self.resize = "torchvision"
            return
        self.habits.append(
            "Resize: transformers uses torchvision by default, and Vergence Pillow. Here both used Pillow."
        )
        if not self.job["video"]:
            choice = {"backend": "pil"} if NEWER else {"use_fast": False}
            self._processor.image_processor = transformers.AutoImageProcessor.from_pretrained(
                self.job["folder"], trust_remote_code=self.job["trust_remote_code"], **choice
            )

    def _process(self, settings: dict[str, Any]) -> dict[str, Any]:
        media: dict[str, Any] = {"images": self.pictures, **settings} if self.pictures else {}
        if self.job["adapted"] and self.pictures:  # some take a flat list for as many prompts
            media["images"] = [self.pictures]
        tokenizer = getattr(self._processor, "tokenizer", None)
        if self._has_template and (not tokenizer or self._text.startswith(tokenizer.bos_token or "\0")):
            media["add_special_tokens"] = False
        resizing: Any = nullcontext()
        if video := self.job["video"]:
            frames = np.stack(media.pop("images"))
            media |= {"videos": [frames], "video_metadata": [dict(video)], "do_sample_frames": False}
            # No video processor has a Pillow back end.
            resizing = mock.patch("torchvision.transforms.v2.functional.resize", _resize_with_pillow)
        with resizing:
            tensors = dict(self._processor(text=self._text, return_tensors="pt", **media))
        tensors.pop("video_metadata", None)
        return tensors

    def _pixels(self) -> int:
        return sum(view.shape[-3] * view.shape[-2] for view in self.views())

    def _ignored_the_limits(self) -> bool:
        """Whether it made other views than ours, and the very ones that it makes when told nothing."""
        if [list(view.shape[-2:-4:-1]) for view in self.views()] == self.job["view_sizes"]:
            return False
        return self._process({})["input_ids"].shape == self._tensors["input_ids"].shape

    def _insist(self) -> None:
        unheeded, settings = self._pixels(), self.job["image_settings"]
        size = settings.get("size", {})
        older_names = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
        for name, value in (settings | older_names).items():
            if hasattr(self._imager, name):
                setattr(self._imager, name, type(self._imager.size)(**value) if name == "size" else value)
        self._tensors = self._process({})
        if (now := self._pixels()) != unheeded:
            self.notes.append(
                f"transformers' processor ignored the pixel limit that it was given, and made {unheeded:,} pixels. "
                f"With the limit set on the processor itself it made {now:,}."
            )
        elif now > self.job["most_pixels"]:  # otherwise the limit does not bind, and the two sides really differ
            raise ValueError(f"its processor cannot be held to the pixel limit: it makes {now:,} pixels regardless")


def _resize_with_pillow(frames: Tensor, size: tuple[int, int], interpolation: Any, **_: Any) -> Tensor:
    method = Image.Resampling[interpolation.name.removesuffix("_EXACT")]
    pictures = frames.reshape(-1, *frames.shape[-3:]).permute(0, 2, 3, 1).numpy()
    resized = np.stack([np.asarray(Image.fromarray(one).resize((size[1], size[0]), method)) for one in pictures])
    return torch.from_numpy(resized).permute(0, 3, 1, 2).reshape(*frames.shape[:-2], *size)

"""Has the checkpoint's own processor prepare the request, and reads back what it really did."""

from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image


class Inputs:
    def __init__(self, job: dict[str, Any], notes: list[str]) -> None:
        folder, trust = job["folder"], {"trust_remote_code": job["trust_remote_code"]}
        self.processor = transformers.AutoProcessor.from_pretrained(folder, **trust)
        self.sees = hasattr(self.processor, "image_processor")
        self.default_resize = self._resize_library() if self.sees else ""
        if self.sees and job["pillow"]:
            newer = int(transformers.__version__.split(".")[0]) >= 5
            choice = {"backend": "pil"} if newer else {"use_fast": False}
            self.processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, **choice, **trust)
        self.resize = self._resize_library() if self.sees else ""

        self._text = self._render(job["turns"])
        pictures = [Image.fromarray(np.load(path)) for path in job["pictures"]]
        self.tensors = self._process(pictures, job["image_settings"])
        if job["view_sizes"] and self._ignored_the_limits(pictures, job):
            self._insist(pictures, job, notes)

    def views(self) -> list[np.ndarray]:
        """What the encoder is fed, as normalised float32 `[height, width, 3]`."""
        if "pixel_values" not in self.tensors:
            return []
        values = self.tensors["pixel_values"].float()
        if "image_grid_thw" not in self.tensors:
            return [view.permute(1, 2, 0).numpy() for view in values.reshape(-1, *values.shape[-3:])]
        patch, merge = self.processor.image_processor.patch_size, self.processor.image_processor.merge_size
        grids, views = self.tensors["image_grid_thw"].tolist(), []
        for (_, rows, columns), patches in zip(grids, values.split([t * h * w for t, h, w in grids]), strict=True):
            first_frame = patches.view(rows // merge, columns // merge, merge, merge, 3, -1, patch, patch)[..., 0, :, :]
            views.append(first_frame.permute(0, 2, 5, 1, 3, 6, 4).reshape(rows * patch, columns * patch, 3).numpy())
        return views

    def followed_by(self, tokens: list[int]) -> dict[str, Any]:
        """The same inputs, with `tokens` as more text after the prompt."""
        more, longer = torch.tensor([tokens], dtype=torch.long), dict(self.tensors)
        longer["input_ids"] = torch.cat((longer["input_ids"], more), dim=1)
        for name, value in (("attention_mask", 1), ("mm_token_type_ids", 0), ("token_type_ids", 0)):
            if name in longer:
                longer[name] = torch.cat((longer[name], torch.full_like(more, value)), dim=1)
        return longer

    def _render(self, turns: list[dict[str, Any]]) -> str:
        plain = [{**turn, "content": "".join(part.get("text", "") for part in turn["content"])} for turn in turns]
        if not getattr(self.processor, "chat_template", None):
            return "\n".join(turn["content"] for turn in plain)
        return self.processor.apply_chat_template(
            turns if self.sees else plain, add_generation_prompt=True, tokenize=False
        )

    def _process(self, pictures: list[Image.Image], settings: dict[str, Any]) -> dict[str, Any]:
        if pictures and not self.sees:
            raise ValueError("this checkpoint's processor takes no images")
        images = {"images": pictures, **settings} if pictures else {}
        return dict(self.processor(text=self._text, return_tensors="pt", **images))

    def _ignored_the_limits(self, pictures: list[Image.Image], job: dict[str, Any]) -> bool:
        """Whether it made other views than ours, and the very ones that it makes when told nothing."""
        sizes = [list(view.shape[1::-1]) for view in self.views()]
        if sizes == job["view_sizes"] or not job["limits_given"]:
            return False
        return self._process(pictures, {})["pixel_values"].shape == self.tensors["pixel_values"].shape

    def _insist(self, pictures: list[Image.Image], job: dict[str, Any], notes: list[str]) -> None:
        unheeded = sum(view[..., 0].size for view in self.views())
        size = job["image_settings"]["size"]
        older_names = {"min_pixels": size.get("shortest_edge"), "max_pixels": size["longest_edge"]}
        for name, value in {**job["image_settings"], **older_names}.items():
            if hasattr(self.processor.image_processor, name):
                current = getattr(self.processor.image_processor, name)
                setattr(self.processor.image_processor, name, type(current)(**value) if name == "size" else value)
        self.tensors = self._process(pictures, {})
        now = sum(view[..., 0].size for view in self.views())
        if now == unheeded:
            raise ValueError(f"its processor cannot be held to the pixel limit: it makes {now:,} pixels regardless")
        notes.append(
            f"transformers' processor ignored the pixel limit that it was given, and made {unheeded:,} pixels. "
            f"With the limit set on the processor itself it made {now:,}."
        )

    def _resize_library(self) -> str:
        lineage = [kind.__name__ for kind in type(self.processor.image_processor).__mro__]
        return "torchvision" if any("Torchvision" in name or name.endswith("Fast") for name in lineage) else "Pillow"

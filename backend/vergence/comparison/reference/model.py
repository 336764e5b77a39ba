"""What a comparison needs of a reference model, however it is loaded and asked."""

import re
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

Job = dict[str, Any]
ENCODERS = re.compile(r"visual|vision|connector|projector|^vpm|^resampler|^mlp1|audio_encoder")
NEWER = int(transformers.__version__.split(".")[0]) >= 5


class ReferenceModel(ABC):
    model: Any
    decoder: Any  # the module that generates; it may be the whole model
    prompt_ids: list[int]  # known after `generate`

    def __init__(self, job: Job) -> None:
        self.job, self.device = job, torch.device(job["device"])
        self.pictures = [Image.fromarray(np.load(path)) for path in job["pictures"]]  # or a video's frames
        self.notes: list[str] = []
        self.habits: list[str] = []  # what it would do otherwise than the engine, had it not been kept from it
        self.resize = "Pillow"
        self.mean_and_std: list[list[float]] = [[], []]

    @abstractmethod
    def generate(self, streamer: Any) -> None:
        """Answers as the decoder's generation config says."""

    @abstractmethod
    def forward(self, reply: list[int], widest: bool) -> Tensor:
        """One pass, from the media to the logits, with `reply` after the prompt."""

    @abstractmethod
    def views(self) -> list[np.ndarray]:
        """What the tower was last fed, normalised: `[height, width, 3]`, or `[frames, height, width, 3]`."""

    def in_encoder(self, name: str) -> bool:
        """Whether this module or weight belongs to a tower or its projector."""
        return bool(ENCODERS.search(name))

    def in_order(self, rows: np.ndarray) -> np.ndarray:
        """A vision block's rows, view by view, with no padding."""
        return rows

    def audio_features(self) -> Tensor | None:
        """What the audio encoder was last fed."""
        return None

    def _load(self, loader: Any, dtype: torch.dtype, **settings: Any) -> Any:
        model, loading = loader.from_pretrained(
            self.job["folder"],
            trust_remote_code=self.job["trust_remote_code"],
            attn_implementation=self.job["attention"],
            output_loading_info=True,
            **{"dtype" if NEWER else "torch_dtype": dtype},
            **settings,
        )
        if (missing := sorted(loading["missing_keys"])) and not self.job["may_lack_weights"]:
            raise ValueError(f"it found no weights for {len(missing)} tensors, such as {missing[0]}")
        return model.eval()


def words_of(turn: dict[str, Any], between: str = "") -> str:
    return between.join(part["text"] for part in turn["content"] if part["type"] == "text")

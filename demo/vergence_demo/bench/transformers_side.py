"""Times transformers in several configurations. The clock starts with its processor's tensors ready on the host."""

import io
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from PIL import Image

from vergence.core import Core
from vergence.limits import GIB

from .workload import Messages, Workload

Variants = dict[str, Callable[[], float]]


class TransformersSide:
    def __init__(self, core: Core, workload: Workload) -> None:
        setup, self.workload, self.sight = core.decisions.setup, workload, core.family.sight
        self.on_gpu, self._prompter = core.device_type == "cuda", core.prompter
        dtype = getattr(torch, setup.dtype)
        loader = transformers.AutoModelForImageTextToText if self.sight else transformers.AutoModelForCausalLM
        self.unquantized = core.family.decoder.awq is not None  # its AWQ kernels come in other packages
        if setup.random_weights or self.unquantized:  # only from_pretrained heeds a quantization_config
            with torch.device(core.device_type):
                self.model = loader.from_config(transformers.AutoConfig.from_pretrained(setup.folder), dtype=dtype)
        else:
            self.model = loader.from_pretrained(setup.folder, dtype=dtype).to(core.device_type)
        self.model.eval()
        reader = transformers.AutoProcessor if self.sight else transformers.AutoTokenizer
        self.processor = reader.from_pretrained(setup.folder)
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "left"

    def rows(self) -> dict[str, Variants]:
        """For each row, the configurations that might be transformers' best."""
        usual, large, work = self.workload.picture, self.workload.large_picture, self.workload

        def decode(**variant: bool) -> float:
            first, whole = self._generate(usual, 1, work.reply_tokens, **variant)
            return (work.reply_tokens - 1) / (whole - first)

        rows = {
            "decode": self._long_variants(decode),
            "first_token": self._short_variants(lambda **variant: 1000 * self._generate(usual, 1, 1, **variant)[1]),
            "batch": self._long_variants(lambda **v: self._generate(usual, work.batch, work.reply_tokens, **v)[1]),
        }
        if large:
            rows["large_first_token"] = self._short_variants(lambda **v: 1000 * self._generate(large, 1, 1, **v)[1])
            rows["large_memory"] = {"SDPA": self._large_memory}
        suffix = ", unquantized" if self.unquantized else ""
        return {row: {name + suffix: run for name, run in variants.items()} for row, variants in rows.items()}

    def _short_variants(self, measure: Callable[..., float]) -> Variants:
        return {"SDPA": measure} | ({"cuDNN attention": lambda: measure(cudnn=True)} if self.on_gpu else {})

    def _long_variants(self, measure: Callable[..., float]) -> Variants:
        return {"SDPA": measure} | ({"static cache, compiled": lambda: measure(static=True)} if self.on_gpu else {})

    def _large_memory(self) -> float:
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        self._generate(self.workload.large_picture, 1, 1)
        return (torch.cuda.max_memory_allocated() - resting) / GIB

    def _generate(
        self, picture: tuple[int, int] | None, requests: int, tokens: int, cudnn: bool = False, static: bool = False
    ) -> tuple[float, float]:
        """Seconds to the first token, and to the last."""
        inputs = self._inputs([self.workload.request(picture) for _ in range(requests)])
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        times = [self._now()]

        def note_first(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if len(times) == 1:
                times.append(self._now())
            return scores

        self.model.generate(
            **inputs.to(self.model.device),
            **({"cache_implementation": "static"} if static else {}),
            max_new_tokens=tokens,
            min_new_tokens=tokens,
            do_sample=False,
            logits_processor=[note_first],
        )
        return times[1] - times[0], self._now() - times[0]

    def _inputs(self, requests: list[Messages]) -> Any:
        parts = [messages[0]["content"] for messages in requests]
        if self.sight is None:
            return self.processor([content[0]["text"] for content in parts], padding=True, return_tensors="pt")
        images = [[Image.open(io.BytesIO(content[0]["image"]))] for content in parts]
        texts = self.processor.apply_chat_template(requests, add_generation_prompt=True, tokenize=False)
        size = images[0][0].size
        most = self.workload.max_pixels if size == self.workload.picture else None
        pixels, _ = self._prompter.pixel_range(self.sight, None, most)
        limits = self.sight.processor_settings(self.sight.plan(size, pixels), pixels)
        return self.processor(text=texts, images=images, padding=True, return_tensors="pt", **limits)

    def _now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

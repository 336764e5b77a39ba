"""Times transformers in several configurations. The clock starts with its processor's tensors ready on the host."""

import functools
import io
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from vergence import Engine, ModelInfo, limits

from .trials import Trial
from .workload import Messages, Workload

Request = Callable[[], Messages]
_COMPILED = "static cache, compiled"


def has_class(model: ModelInfo) -> bool:
    return _config(model).get("model_type") in transformers.CONFIG_MAPPING


def _config(model: ModelInfo) -> dict[str, Any]:
    return transformers.PretrainedConfig.get_config_dict(model.folder)[0]


class TransformersSide:
    def __init__(self, engine: Engine, workload: Workload) -> None:
        info, folder = engine.info, engine.info.model.folder  # of a hub model, the snapshot that the engine read
        self.workload, self.vision, self._estimate = workload, info.model.vision, engine.estimate
        self.on_gpu = info.device_type == "cuda"
        if self.on_gpu:
            torch.cuda.set_device(info.options.first_gpu)
        self.dtype = info.dtype if self.on_gpu else "float32"
        self.unquantized = bool(_config(info.model).get("quantization_config"))  # its kernels come in other packages
        dtype = getattr(torch, self.dtype)
        loader = transformers.AutoModelForImageTextToText if self.vision else transformers.AutoModelForCausalLM
        if info.options.random_weights or self.unquantized:  # only from_pretrained heeds a quantization_config
            with torch.device(info.device_type):
                self.model = loader.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=dtype)
        else:
            self.model = loader.from_pretrained(folder, dtype=dtype).to(info.device_type)
        self.model.eval()
        reader = transformers.AutoProcessor if self.vision else transformers.AutoTokenizer
        self.processor = reader.from_pretrained(folder)
        if template := info.options.chat_template:
            self.processor.chat_template = Path(template).expanduser().read_text("utf-8-sig")
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "left"
        self._inputs = functools.cache(self._prepare)  # it keeps nothing between calls, so one request will do

    def trials(self, compiled_rows: tuple[str, ...]) -> list[tuple[str, str, Trial]]:
        """Each row, with each configuration that might be its best. Those that wait for the compiler come last."""
        work = self.workload

        def first_token(request: Request, **variant: bool) -> Trial:
            return Trial(lambda: 1000 * self._generate(request, 1, 1, **variant)[1])

        def decode(tokens: int = work.reply_tokens, **variant: bool) -> float:
            first, whole = self._generate(work.usual, 1, tokens, **variant)
            return (tokens - 1) / (whole - first)

        def batch(tokens: int = work.reply_tokens, **variant: bool) -> float:
            return self._generate(work.usual, work.batch, tokens, **variant)[1]

        trials = [
            ("decode", "SDPA", Trial(decode, warm_up=lambda: decode(4))),
            ("first_token", "SDPA", first_token(work.usual)),
            ("batch", "SDPA", Trial(batch, warm_up=lambda: batch(4))),
        ]
        if self.on_gpu:
            trials.append(("first_token", "cuDNN attention", first_token(work.usual, cudnn=True)))
        if work.small_picture:
            trials += [
                ("small_first_token", "SDPA", first_token(work.small)),
                ("small_first_token", "cuDNN attention", first_token(work.small, cudnn=True)),
            ]
        if work.large_picture:
            trials += [
                ("large_memory", "SDPA", Trial(self._large_memory, exact=True)),
                ("large_first_token", "SDPA", first_token(work.large)),
                ("large_first_token", "cuDNN attention", first_token(work.large, cudnn=True)),
            ]
        for row, run in (("decode", decode), ("batch", batch)):
            if self.on_gpu and row in compiled_rows:
                trials.append((row, _COMPILED, Trial(functools.partial(run, static=True))))
        return trials

    def _large_memory(self) -> float:
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        self._generate(self.workload.large, 1, 1)
        return (torch.cuda.max_memory_allocated() - resting) / limits.GIB

    def _generate(
        self, request: Request, requests: int, tokens: int, cudnn: bool = False, static: bool = False
    ) -> tuple[float, float]:
        """Seconds to the first token, and to the last."""
        inputs = self._inputs(request, requests)
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        times = [self._now()]

        def note_first(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if len(times) == 1:
                times.append(self._now())
            return scores

        self.model.generate(
            **{name: tensor.to(self.model.device) for name, tensor in inputs.items()},
            **({"cache_implementation": "static"} if static else {}),
            max_new_tokens=tokens,
            min_new_tokens=tokens,
            do_sample=False,
            logits_processor=[note_first],
        )
        return times[1] - times[0], self._now() - times[0]

    def _prepare(self, request: Request, count: int) -> Any:
        requests = [request() for _ in range(count)]
        parts = [messages[0]["content"] for messages in requests]
        if self.vision is None:
            return self.processor([content[0]["text"] for content in parts], padding=True, return_tensors="pt")
        images = [[Image.open(io.BytesIO(content[0]["image"]))] for content in parts]
        texts = self.processor.apply_chat_template(requests, add_generation_prompt=True, tokenize=False)
        most = None if request == self.workload.large else self.workload.max_pixels
        settings = self._estimate.processor_settings(images[0][0].size, most)
        return self.processor(text=texts, images=images, padding=True, return_tensors="pt", **settings)

    def _now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

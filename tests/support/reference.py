"""transformers, with its own processor and Pillow's resize, as the independent side of a test."""

from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.video_processing_utils import BaseVideoProcessor

from support.requests import run


def assert_same(engine, reference, messages, max_pixels=None, tokens=32, theirs=None, **image_settings):
    prompt, expected, expected_logits = reference.generate(theirs or messages, tokens, **image_settings)
    reply, logits = run(engine, messages, max_pixels=max_pixels, max_tokens=tokens)
    assert reply.prompt_token_ids == prompt
    assert reply.token_ids == expected
    assert np.abs(logits - expected_logits).max() <= 1e-3
    return reply


def _resize_with_pillow(_, image, size, resample=None, **__):
    """Video processors have no Pillow back end."""
    frames = [Image.fromarray(frame.permute(1, 2, 0).numpy()) for frame in image.flatten(0, -4)]
    resized = np.stack([frame.resize((size.width, size.height), resample) for frame in frames])
    return torch.from_numpy(resized).permute(0, 3, 1, 2).unflatten(0, image.shape[:-3]).contiguous()


class Reference:
    def __init__(self, name, dtype=torch.float32, model=None):
        self.sees = hasattr(transformers.AutoConfig.from_pretrained(name), "vision_config")
        if self.sees:
            self.processor = transformers.AutoProcessor.from_pretrained(name)
            self.processor.image_processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
        else:
            self.processor = transformers.AutoTokenizer.from_pretrained(name)
        loader = transformers.AutoModelForImageTextToText if self.sees else transformers.AutoModelForCausalLM
        self.model = (model or loader.from_pretrained(name, dtype=dtype)).eval()

    def inputs(self, messages, **image_settings):
        if not self.sees and self.processor.chat_template:
            inputs = self.processor.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            return inputs.to(self.model.device)
        if not self.sees:
            return self.processor(messages, return_tensors="pt").to(self.model.device)
        parts = [part for message in messages for part in message["content"]]
        sources = [part["image"] for part in parts if part["type"] == "image"]
        images = [source if isinstance(source, Image.Image) else Image.open(source) for source in sources]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        for video in (part for part in parts if part["type"] == "video"):
            count, rate = len(video["frames"]), video["rate"]
            image_settings |= {"videos": [np.stack(video["frames"])], "do_sample_frames": True}
            image_settings["video_metadata"] = [{"total_num_frames": count, "fps": rate, "duration": count / rate}]
            image_settings["fps"] = getattr(self.processor.video_processor, "fps", None) or 2
        with mock.patch.object(BaseVideoProcessor, "resize", _resize_with_pillow):
            inputs = self.processor(text=text, images=images or None, return_tensors="pt", **image_settings)
        inputs.pop("video_metadata", None)
        return inputs.to(self.model.device)

    def generate(self, messages, tokens, generation=None, **image_settings):
        """Prompt ids, `tokens` greedy ids whatever ends them, and the raw logits of each."""
        inputs = self.inputs(messages, **image_settings)
        self.model.generation_config.eos_token_id = None
        output = self.model.generate(
            **inputs,
            **{"do_sample": False, "max_new_tokens": tokens, **(generation or {})},
            output_logits=True,
            return_dict_in_generate=True,
        )
        prompt = inputs["input_ids"][0].tolist()
        return prompt, output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits).float().cpu().numpy()

    def forced_logits(self, messages, forced):
        """The logits before each of `forced`, through the same cached decoding as a free reply."""
        start = self.inputs(messages)["input_ids"].shape[1]
        only = {"prefix_allowed_tokens_fn": lambda _, ids: [forced[len(ids) - start]]}
        # cuDNN's attention plans anew for each length, which takes longer than all else.
        attention = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), attention:
            return self.generate(messages, len(forced), only)[2]

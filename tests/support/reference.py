"""transformers, with its own processor and Pillow's resize, as the independent side of a test."""

import torch
import transformers
from PIL import Image


class Reference:
    def __init__(self, name, dtype=torch.float32, model=None):
        self.sees = transformers.AutoConfig.from_pretrained(name).model_type != "gpt2"
        if self.sees:
            self.processor = transformers.AutoProcessor.from_pretrained(name)
            self.processor.image_processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
        else:
            self.processor = transformers.AutoTokenizer.from_pretrained(name)
        loader = transformers.AutoModelForImageTextToText if self.sees else transformers.AutoModelForCausalLM
        self.model = (model or loader.from_pretrained(name, dtype=dtype)).eval()

    def inputs(self, messages, **image_settings):
        if not self.sees:
            return self.processor(messages, return_tensors="pt").to(self.model.device)
        sources = [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]
        images = [source if isinstance(source, Image.Image) else Image.open(source) for source in sources]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        inputs = self.processor(text=text, images=images or None, return_tensors="pt", **image_settings)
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
        return self.generate(messages, len(forced), only)[2]

"""A model that brings its own code.

That code is asked as its makers show, and does everything up to the call of its decoder's `generate`. There we take
over what it hands in, so that the settings are ours and a reply can be forced.
"""

from abc import abstractmethod
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from .model import Job, ReferenceModel

_NO_HABITS = ("inputs_embeds", "attention_mask", "position_ids", "pad_token_id", "eos_token_id", "max_new_tokens")


class _HandedOver(Exception):
    pass


class OwnCode(ReferenceModel):
    decoder_name: str  # within the model
    tower_name: str  # the module whose first argument is the pixels

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job["attention"] == "flash_attention_2":
            raise ValueError("its own code cannot leave flash attention for the wider run; choose another attention")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(job["folder"], trust_remote_code=True)
        stored = getattr(torch, job["stored_dtype"])

        def narrowed(_: nn.Module, __: str, weight: nn.Parameter) -> Any:
            return nn.Parameter(weight.to(stored)) if weight.dtype == torch.float32 != stored else None

        # Built in float32 with the weights alone narrowed, or tables such as the rotary ones would be rounded for good.
        with nn.modules.module.register_module_parameter_registration_hook(narrowed):
            self.model = self._build()
        self.decoder = self.model.get_submodule(self.decoder_name)
        for name, module in self.model.named_modules():
            if self.in_encoder(name) and isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.LayerNorm):
                module.register_forward_pre_hook(_in_its_dtype)  # such code takes one dtype for granted
        self._tower_calls: list[tuple[Tensor, dict[str, Any]]] = []

    def generate(self, streamer: Any) -> None:
        prompt = self._embeddings(widest=False)
        mask = torch.ones(prompt.shape[:2], dtype=torch.long, device=self.device)
        transformers.GenerationMixin.generate(
            self.decoder, inputs_embeds=prompt, attention_mask=mask, streamer=streamer
        )

    def forward(self, reply: list[int], widest: bool) -> Tensor:
        prompt = self._embeddings(widest)
        more = self.decoder.get_input_embeddings()(torch.tensor([reply], dtype=torch.long, device=self.device))
        whole = torch.cat((prompt, more * getattr(self.decoder.config, "scale_emb", 1)), dim=1)
        return self.decoder(inputs_embeds=whole, use_cache=False, return_dict=True).logits[0]

    def views(self) -> list[np.ndarray]:
        batches = [pixels for pixels, _ in self._tower_calls] if self.pictures else []
        return [view.permute(1, 2, 0).float().numpy() for batch in batches for view in batch]

    def _build(self) -> Any:
        return self._load(transformers.AutoModel, torch.float32)

    @abstractmethod
    def _ask(self, widest: bool) -> None:
        """Calls the model's own entry point, without sampling."""

    def _prompt_ids(self, embedded: list[int], length: int) -> list[int]:
        """`embedded` are the ids that its code looked up, for a prompt of `length` rows."""
        return embedded

    def _embeddings(self, widest: bool) -> Tensor:
        embedded: list[int] = []
        self._tower_calls = []

        def hand_over(_: Any, **arguments: Any) -> None:
            raise _HandedOver(arguments)

        def keep_pixels(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            self._tower_calls.append(((args[0] if args else kwargs["pixel_values"]).cpu(), kwargs))

        with ExitStack() as watching:
            table, tower = self.decoder.get_input_embeddings(), self.model.get_submodule(self.tower_name)
            for watcher in (
                mock.patch.object(transformers.GenerationMixin, "generate", hand_over),
                table.register_forward_pre_hook(lambda _, args: embedded.extend(args[0].flatten().tolist())),
                tower.register_forward_pre_hook(keep_pixels, with_kwargs=True),
            ):
                watching.enter_context(watcher)
            try:
                self._ask(widest)
            except _HandedOver as handed:
                [arguments] = handed.args
            else:
                raise ValueError("its code answered without calling its decoder's generate()")
        self.prompt_ids = self._prompt_ids(embedded, arguments["inputs_embeds"].shape[1])
        self._note_habits(arguments)
        return arguments["inputs_embeds"].to(table.weight.dtype)

    def _note_habits(self, arguments: dict[str, Any]) -> None:
        for key, value in arguments.items():
            if key not in _NO_HABITS and type(value) in (int, float):
                self.habits.append(f"{key} = {value}: its own code sets this when told not to sample. Here it did not.")
        if (mask := arguments.get("attention_mask")) is not None and not mask.all():
            hidden = {token for token, seen in zip(self.prompt_ids, mask[0].tolist(), strict=False) if not seen}
            self.habits.append(
                f"Mask: its own code takes {self.tokenizer.decode(sorted(hidden))!r} for padding, and hides it from "
                "the model. Here it was read."
            )


def _in_its_dtype(module: Any, args: Any) -> Any:
    return args if module.weight is None else (args[0].to(module.weight.device, module.weight.dtype), *args[1:])

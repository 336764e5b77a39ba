"""A loaded reference model, run in any dtypes, whole or block by block."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .fingerprint import fingerprint
from .model import ReferenceModel
from .routing import is_router

_STACK = re.compile(r"\.(blocks|layers|encoders|h)$")
_ROUNDED = 32  # inputs that share a scale
_WEIGHT_SHARE = 0.6  # of the memory granted; the rest is for activations


class Network:
    def __init__(self, reference: ReferenceModel) -> None:
        self._reference, self.model, self.device = reference, reference.model, reference.device
        self._memory, self._notes = reference.job["memory"], reference.notes
        self._stored = {name: weight.data for name, weight in self.model.named_parameters()}
        for module in filter(lambda one: hasattr(one, "scalar_embed_scale"), self.model.modules()):
            # Gemma's was rounded to the stored dtype. Each run should round it to its own.
            module.embed_scale = torch.tensor(module.scalar_embed_scale, dtype=torch.float64)
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(self.device)
        self._blocks: dict[str, tuple[str, nn.Module]] = {}
        for name, stack in self.model.named_modules():
            if _STACK.search(name) and isinstance(stack, nn.ModuleList | nn.Sequential):
                kind = "audio" if "audio" in name else "vision" if self._reference.in_encoder(name) else "decoder"
                self._blocks |= {f"{kind}.{index}": (f"{name}.{index}.", block) for index, block in enumerate(stack)}
        self.routers = {
            stage.replace("decoder", "router"): module
            for stage, (_, block) in self._blocks.items()
            for module in filter(is_router, block.modules())
        }
        self.used: dict[str, str] = {}  # the dtype that each half was last seen to compute in

    @contextmanager
    def running_in(self, decoder: str, vision: str) -> Iterator[None]:
        """Only weights are cast: tables such as the rotary frequencies keep their precision."""
        dtypes = {
            name: getattr(torch, vision if self._reference.in_encoder(name) else decoder) for name in self._stored
        }
        weights = dict(self.model.named_parameters())

        def mover(names: list[str], in_: bool) -> Callable[..., None]:
            @torch.inference_mode(False)
            def move(*_: object) -> None:
                for name in names:
                    stored = self._stored[name]
                    weights[name].data = stored.to(self.device, dtypes[name]) if in_ else stored

            return move

        size = sum(stored.numel() * torch.finfo(dtypes[name]).bits // 8 for name, stored in self._stored.items())
        resident = list(weights)
        with ExitStack() as cleanup:
            if size > _WEIGHT_SHARE * self._memory:
                self._notes.append(f"Memory is short, so transformers ran in {decoder} block by block, which is slow.")
                for prefix, block in self._blocks.values():
                    own = [name for name in weights if name.startswith(prefix)]
                    resident = [name for name in resident if not name.startswith(prefix)]
                    cleanup.callback(block.register_forward_pre_hook(mover(own, True)).remove)
                    cleanup.callback(block.register_forward_hook(mover(own, False)).remove)
            for kind in ("vision", "decoder"):
                if f"{kind}.0" in self._blocks:
                    cleanup.callback(self._blocks[f"{kind}.0"][1].register_forward_hook(self._noting(kind)).remove)
            cleanup.callback(mover(list(weights), False))
            mover(resident, True)()
            yield

    @contextmanager
    def rounding_inputs(self, kind: str) -> Iterator[None]:
        """Of the language model's products, to "int8" or "fp8". The error that this causes then counts as rounding."""
        with ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if type(module).__name__ in ("Linear", "Conv1D") and not self._reference.in_encoder(name):
                    hooks.enter_context(module.register_forward_pre_hook(_in_fp8 if kind == "fp8" else _in_int8))
            yield

    def scoring(self, last_rows: int) -> Any:
        """Inside, the head sees only these rows; a whole prompt's logits would take gigabytes."""
        head = self._reference.decoder.get_output_embeddings()
        return head.register_forward_pre_hook(lambda _, args: args[0][:, -last_rows:])

    def trace(self, reply: list[int], widest: bool) -> dict[str, np.ndarray]:
        """One pass over the prompt and `reply`: every stage's fingerprint, the positions, and the reply's logits."""
        seen: dict[str, list[np.ndarray]] = {}

        def output_of(stage: str) -> Callable[..., None]:
            def keep(_: nn.Module, __: Any, output: Any) -> None:
                seen.setdefault(stage, []).append(fingerprint(output[0] if isinstance(output, tuple) else output))

            return keep

        def keep_embeddings(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            seen["embeddings"] = [fingerprint(args[0] if args else kwargs["hidden_states"])]
            if "positions" not in seen:  # older rotary modules are told only a length
                keep_positions(_, [kwargs.get("position_ids")], {})

        def keep_positions(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            for value in (*args, *kwargs.values()):
                if isinstance(value, Tensor) and not value.is_floating_point():
                    seen["positions"] = [value.reshape(-1, value.shape[-1]).T.cpu().numpy()]

        traced = [stage for stage in self._blocks if stage.startswith("decoder") or not self._reference.job["adapted"]]
        hooks = [self._blocks[stage][1].register_forward_hook(output_of(stage)) for stage in traced]
        hooks.append(self._blocks["decoder.0"][1].register_forward_pre_hook(keep_embeddings, with_kwargs=True))
        for name, module in self.model.named_modules():
            if name.endswith(("rotary_emb", "wpe")) and not self._reference.in_encoder(name):
                hooks.append(module.register_forward_pre_hook(keep_positions, with_kwargs=True))
        with ExitStack() as cleanup:
            for hook in (*hooks, self.scoring(len(reply))):
                cleanup.enter_context(hook)
            logits = self._reference.forward(reply[:-1], widest)[-len(reply) :]
        stages = {stage: np.concatenate(parts) for stage, parts in seen.items()}
        stages |= {
            stage: self._reference.in_order(rows) for stage, rows in stages.items() if stage.startswith("vision")
        }
        if (features := self._reference.audio_features()) is not None:
            stages["audio_features"] = fingerprint(features)
        return stages | {"logits": (logits if logits.dtype == torch.float64 else logits.float()).cpu().numpy()}

    def _noting(self, kind: str) -> Callable[..., None]:
        def note(_: nn.Module, __: Any, output: Any) -> None:
            self.used[kind] = str((output[0] if isinstance(output, tuple) else output).dtype).removeprefix("torch.")

        return note


def _in_fp8(_: nn.Module, args: Any) -> Any:
    scales = (x := args[0]).float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return ((x / scales).to(torch.float8_e4m3fn).float() * scales).to(x.dtype)


def _in_int8(_: nn.Module, args: Any) -> Any:
    if (x := args[0]).shape[-1] % _ROUNDED:
        return args
    pieces = x.float().unflatten(-1, (-1, _ROUNDED))
    scales = pieces.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((pieces / scales).round() * scales).flatten(-2).to(x.dtype)

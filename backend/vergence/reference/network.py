"""transformers' model, loaded once and then run in any dtypes, whole or block by block."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from .fingerprint import fingerprint

_VISION = re.compile(r"visual|vision|connector|projector")
_WEIGHT_SHARE = 0.6  # of the memory granted; the rest is for activations


class Network:
    def __init__(self, job: dict[str, Any], sees: bool, notes: list[str]) -> None:
        self.device, self._memory, self._notes = torch.device(job["device"]), job["memory"], notes
        names = ("AutoModelForImageTextToText", "AutoModelForVision2Seq") if sees else ("AutoModelForCausalLM",)
        loader = next(getattr(transformers, name) for name in names if hasattr(transformers, name))
        keyword = "dtype" if int(transformers.__version__.split(".")[0]) >= 5 else "torch_dtype"
        stored = getattr(torch, job["stored_dtype"])
        self.model, loading = loader.from_pretrained(
            job["folder"],
            trust_remote_code=job["trust_remote_code"],
            attn_implementation=job["attention"],
            output_loading_info=True,
            **{keyword: stored},
        )
        if missing := sorted(loading["missing_keys"]):
            raise ValueError(f"it found no weights for {len(missing)} tensors, such as {missing[0]}")
        if self.model.dtype != stored:
            notes.append(f"transformers ignored the dtype it was given, and loaded {self.model.dtype}; it was recast.")
        self.model.eval()
        self._stored = {name: weight.data for name, weight in self.model.named_parameters()}
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(self.device)
        lists = [(name, m) for name, m in self.model.named_modules() if isinstance(m, nn.ModuleList)]
        self._blocks: dict[str, tuple[str, nn.Module]] = {}
        for kind in ("vision", "decoder"):
            stacks = [(name, m) for name, m in lists if bool(_VISION.search(name)) == (kind == "vision")]
            name, stack = max(stacks, key=lambda pair: len(pair[1]), default=("", nn.ModuleList()))
            self._blocks |= {f"{kind}.{index}": (f"{name}.{index}.", block) for index, block in enumerate(stack)}
        self.used: dict[str, str] = {}  # the dtype that each half was last seen to compute in

    @contextmanager
    def running_in(self, decoder: str, vision: str) -> Iterator[None]:
        """Only weights are cast: tables such as the rotary frequencies keep their precision."""
        dtypes = {name: getattr(torch, vision if _VISION.search(name) else decoder) for name in self._stored}
        weights = dict(self.model.named_parameters())

        def mover(names: list[str], in_: bool) -> Callable[..., None]:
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

    def on_device(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return {name: value.to(self.device) if isinstance(value, Tensor) else value for name, value in inputs.items()}

    def trace(self, inputs: dict[str, Any], last_rows: int) -> dict[str, np.ndarray]:
        """One pass over the inputs: every stage's fingerprint, the positions, and the last rows' logits."""
        seen: dict[str, list[np.ndarray]] = {}

        def output_of(stage: str) -> Callable[..., None]:
            def keep(_: nn.Module, __: Any, output: Any) -> None:
                seen.setdefault(stage, []).append(fingerprint(output[0] if isinstance(output, tuple) else output))

            return keep

        def keep_embeddings(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            seen["embeddings"] = [fingerprint(args[0] if args else kwargs["hidden_states"])]

        def keep_positions(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            for value in (*args, *kwargs.values()):
                if isinstance(value, Tensor) and not value.is_floating_point():
                    seen["positions"] = [value.reshape(-1, value.shape[-1]).T.cpu().numpy()]

        hooks = [block.register_forward_hook(output_of(stage)) for stage, (_, block) in self._blocks.items()]
        hooks.append(self._blocks["decoder.0"][1].register_forward_pre_hook(keep_embeddings, with_kwargs=True))
        for name, module in self.model.named_modules():
            if name.endswith(("rotary_emb", "wpe")) and not _VISION.search(name):
                hooks.append(module.register_forward_pre_hook(keep_positions, with_kwargs=True))
        frugal = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        try:
            extra = {"logits_to_keep": last_rows} if frugal else {}
            logits = self.model(**self.on_device(inputs), use_cache=False, **extra).logits[0, -last_rows:]
        finally:
            for hook in hooks:
                hook.remove()
        stages = {stage: np.concatenate(parts) for stage, parts in seen.items()}
        return stages | {"logits": (logits if logits.dtype == torch.float64 else logits.float()).cpu().numpy()}

    def _noting(self, kind: str) -> Callable[..., None]:
        def note(_: nn.Module, __: Any, output: Any) -> None:
            self.used[kind] = str((output[0] if isinstance(output, tuple) else output).dtype).removeprefix("torch.")

        return note

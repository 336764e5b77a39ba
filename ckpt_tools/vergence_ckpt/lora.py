"""Merges a PEFT adapter into the draft: an adapted weight gets an update, which is applied as it is written."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from vergence import SetupError
from vergence.inspection import STORED_DTYPES, Family, Fields, StoredTensor, json_object, read_header, stub_fault

from .draft import Draft
from .findings import counted, some_of
from .tensors import untied
from .values import Reader, Weight, is_pickle, pickled_tensors

_CONFIG, _WEIGHT_FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_WRAPPING = re.compile(r"^base_model\.model\.|\.(base_layer|modules_to_save|default)(?=\.)")
_PART = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
# Variants whose effect is not W + scale * B A.
_UNSUPPORTED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication"),
    *("trainable_token_indices", "use_bdlora", "use_qalora"),
)
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")  # the others also change the base weights


@dataclass(frozen=True)
class _Update:
    base: StoredTensor
    down: StoredTensor  # A: [rank, inputs...]
    up: StoredTensor  # B: [outputs, rank...]
    magnitude: StoredTensor | None  # DoRA's length for each output
    scale: float
    transposed: bool  # the base is [inputs, outputs]

    def __call__(self, values: Tensor, rows: slice) -> Tensor:
        merged = self._sum(values, rows)
        if self.magnitude:
            wanted = Reader().read(self.magnitude).float().flatten()
            merged *= wanted / self._column_norms if self.transposed else (wanted[rows] / merged.norm(dim=1))[:, None]
        return merged.reshape(values.shape)

    def _sum(self, values: Tensor, rows: slice) -> Tensor:
        down, up = (Reader().read(factor).float().flatten(1) for factor in (self.down, self.up))
        return values.float().flatten(1) + self.scale * (down.T[rows] @ up.T if self.transposed else up[rows] @ down)

    @functools.cached_property
    def _column_norms(self) -> Tensor:
        squares = [self._sum(values, rows).square().sum(0) for rows, values in Reader().chunks(self.base)]
        return torch.stack(squares).sum(0).sqrt()


@dataclass(frozen=True)
class _ExpertsUpdate:
    down: StoredTensor  # A: [experts * rank, inputs]
    up: StoredTensor  # B: [outputs, rank * experts]
    count: int
    scale: float

    def of_stack(self, transposed: bool, values: Tensor, experts: slice) -> Tensor:
        change = self._change(experts, slice(None))
        return values.float() + (change.mT if transposed else change)

    def of_one(self, expert: int, first_output: int, values: Tensor, rows: slice) -> Tensor:
        outputs = slice(first_output + rows.start, first_output + rows.stop)
        return values.float() + self._change(slice(expert, expert + 1), outputs)[0]

    def _change(self, experts: slice, outputs: slice) -> Tensor:
        down = Reader().read(self.down).unflatten(0, (self.count, -1))[experts]
        up = Reader().read(self.up, outputs).unflatten(1, (-1, self.count))[:, :, experts]
        return self.scale * (up.permute(2, 0, 1).float() @ down.float())


def merge_adapter(draft: Draft, family: Family, folder: Path) -> None:
    config, tensors = _open(folder)
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    stacks: dict[tuple[str, int], dict[str, StoredTensor]] = defaultdict(dict)
    replacements = {}
    for tensor in tensors:
        name = _WRAPPING.sub("", tensor.name)
        if (match := _PART.fullmatch(name)) and match[1].endswith(".experts"):  # a wrapper for each stack, nested
            stacks[match[1], tensor.name.count(".base_layer.")][match[2]] = tensor
        elif match:
            modules[match[1]][match[2]] = tensor
        elif ".original_module." not in name:  # modules_to_save, trained biases, and an embedding that was saved along
            replacements[family.published(name)] = tensor
    targets = {module: _target(draft, family, module) for module in modules}

    if {family.embedding, family.head} & {*targets.values(), *replacements}:
        _untie(draft, family)
    unknown = [name for name in [*targets.values(), *replacements] if name not in draft.weights]
    if packed := [name for name in unknown if name.removesuffix("weight") + "qweight" in draft.weights]:
        raise SetupError(
            f"The adapter changes {some_of(packed)}, which is quantized. Merge it into the original model."
        )
    if unknown:
        raise _other_model(f"it changes {some_of(unknown)}, which {draft.name} does not have")
    for name, tensor in replacements.items():
        if tensor.shape != (weight := draft.weights[name]).stored.shape:
            raise _other_model(f"its {name} is {list(tensor.shape)}, not {list(weight.stored.shape)}")
        draft.weights[name] = replace(weight, stored=tensor)

    sources = family.sources()
    for module, parts in modules.items():
        name = targets[module]
        transposed = "embedding_A" in parts or (name in sources and sources[name].transposed)
        update = _update(config, module, parts, draft.weights[name], transposed)
        draft.weights[name] = replace(draft.weights[name], update=update)
        if bias := parts.get("B.bias"):
            _add_bias(draft, name.removesuffix("weight") + "bias", bias, update.scale)
    for (module, _), parts in stacks.items():
        _merge_into_experts(draft, family, config, module, parts)
    also = f", and take {some_of(replacements)} from it" if replacements else ""
    draft.changes.append(f"Merge the adapter {folder} into {counted(len(modules) + len(stacks), 'tensor')}{also}.")


def adapter_weights(folder: Path) -> Path:
    file = next((folder / name for name in _WEIGHT_FILES if (folder / name).exists()), None)
    if file is None or not (folder / _CONFIG).is_file():
        raise SetupError(f"--lora {folder} should be a folder with {_CONFIG} and {_WEIGHT_FILES[0]}.")
    if fault := stub_fault(str(file), file):
        raise fault
    return file


def _open(folder: Path) -> tuple[Fields, list[StoredTensor]]:
    file = adapter_weights(folder)
    config = Fields(json_object(folder / _CONFIG, (folder / _CONFIG).read_bytes), _CONFIG)
    config.require(peft_type="LORA")
    if variant := next(filter(config.values.get, _UNSUPPORTED), None):
        raise SetupError(f"{_CONFIG} sets {variant}, which cannot be merged here. Merge the adapter with PEFT.")
    if (start := config.values.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise SetupError(
            f"{_CONFIG}: init_lora_weights = {start!r} also changed the base weights. Save the adapter as a plain LoRA "
            "(PEFT's path_initial_model_for_weight_conversion)."
        )
    if not (tensors := pickled_tensors(file) if is_pickle(file) else read_header(file)):
        raise SetupError(f"{file} holds no tensors. Save the adapter again.")
    return config, tensors


def _target(draft: Draft, family: Family, module: str) -> str:
    fused = family.published(f"{module}.in_proj_weight")  # torch.nn.MultiheadAttention
    return fused if fused in draft.weights else family.published(f"{module}.weight")


def _untie(draft: Draft, family: Family) -> None:
    """The adapter was trained with the other of the two unchanged, which one shared tensor cannot express."""
    embedding, head = family.embedding, family.head
    if head not in draft.weights:
        draft.weights[head] = draft.weights[embedding]
    if draft.config.values.get("tie_word_embeddings") is not False or family.decoder.tied:
        draft.put("config.json", untied(draft))
        draft.changes.append(f"Keep {head} apart from the embedding, as the adapter changes one of them.")


def _update(config: Fields, module: str, parts: dict[str, StoredTensor], weight: Weight, transposed: bool) -> _Update:
    (down, up), magnitude = _factors(config, module, parts), parts.get("magnitude_vector")
    shape, rank = weight.stored.shape, down.shape[0]
    outputs, inputs = (shape[0], math.prod(shape[1:]))[:: -1 if transposed else 1]
    found = (math.prod(down.shape[1:]), up.shape[0], math.prod(up.shape[1:]))
    if not rank or found != (inputs, outputs, rank) or (magnitude and math.prod(magnitude.shape) != outputs):
        raise _other_model(f"{list(up.shape)} times {list(down.shape)} does not give {module}'s {list(shape)}")
    if weight.stored.dtype not in STORED_DTYPES:
        raise SetupError(f"The adapter changes {module}, which is quantized. Merge it into the original model.")
    return _Update(weight.stored, down, up, magnitude, _scale(config, module, rank), transposed)


def _merge_into_experts(
    draft: Draft, family: Family, config: Fields, module: str, parts: dict[str, StoredTensor]
) -> None:
    """PEFT adapts them as transformers holds them, in two stacks. The file tells which only by the shapes."""
    (down, up), sizes, width = _factors(config, module, parts), family.decoder.experts, family.decoder.width
    stored, sources = family.published(module), family.sources()
    if sizes is None or not any(name.startswith(f"{stored}.") for name in sources):
        raise _other_model(f"it changes {stored}, which {draft.name} does not have")
    shapes = {(2 * sizes.width, width): "gate_up_proj", (width, sizes.width): "down_proj"}
    stack, rank = shapes.get((up.shape[0], down.shape[-1])), down.shape[0] // sizes.count
    if not (stack and rank) or (down.shape[:-1], up.shape[1:]) != ((rank * sizes.count,),) * 2:
        raise _other_model(f"{list(up.shape)} times {list(down.shape)} gives neither stack of {module}")
    update = _ExpertsUpdate(down, up, sizes.count, _scale(config, f"{module}.{stack}", rank))
    updates: dict[str, Callable[[Tensor, slice], Tensor]] = {}
    if (name := f"{stored}.{stack}") in sources:
        updates[name] = functools.partial(update.of_stack, sources[name].transposed)
    else:
        matrices = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
        for expert, (place, matrix) in product(range(sizes.count), enumerate(matrices)):
            updates[f"{stored}.{expert}.{matrix}.weight"] = functools.partial(
                update.of_one, expert, place * sizes.width
            )
    draft.weights |= {name: replace(draft.weights[name], update=one) for name, one in updates.items()}


def _factors(config: Fields, module: str, parts: dict[str, StoredTensor]) -> tuple[StoredTensor, StoredTensor]:
    down, up = (parts.get(f"{side}.weight") or parts.get(f"embedding_{side}") for side in "AB")
    if not down or not up or (config.get("use_dora", bool, False) and "magnitude_vector" not in parts):
        raise SetupError(f"The adapter has only some of its tensors for {module}. Save it again.")
    return down, up


def _scale(config: Fields, module: str, rank: int) -> float:
    alpha, alphas = config.get("lora_alpha", float), config.section("alpha_pattern")
    try:
        pattern = next((key for key in alphas.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
    except re.error as error:
        raise SetupError(f"{_CONFIG}: a key of alpha_pattern is no regular expression ({error}).") from error
    alpha = alpha if pattern is None else alphas.get(pattern, float)
    return alpha / (math.sqrt(rank) if config.get("use_rslora", bool, False) else rank)


def _add_bias(draft: Draft, name: str, bias: StoredTensor, scale: float) -> None:
    if name not in draft.weights or draft.weights[name].stored.shape != bias.shape:
        raise SetupError(f"The adapter adds to {name}, which the model does not have. Train it without lora_bias.")
    draft.weights[name] = replace(
        draft.weights[name], update=lambda values, rows: values.float() + scale * Reader().read(bias, rows).float()
    )


def _other_model(sign: str) -> SetupError:
    return SetupError(f"The adapter does not fit: {sign}. Give the model that it was trained on.")

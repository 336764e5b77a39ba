"""Reads what a checkpoint says of its experts: their sizes from the config, and their layout from the tensors."""

from collections.abc import Iterable, Mapping

from ..checkpoint import Fields, StoredTensor
from ..errors import SetupError
from ..models.decoder.names import ExpertLayout
from ..models.decoder.spec import DecoderSpec, ExpertSizes
from . import configs


def expert_sizes(config: Fields, layers: Iterable[int], normalized: bool, shared_width: int = 0) -> ExpertSizes | None:
    if not (layers := frozenset(layers)):
        return None
    count, top_k = config.count(_count_key(config)), config.count("num_experts_per_tok")
    if top_k > count:
        raise SetupError(f"{config.file}: num_experts_per_tok = {top_k} is more than the {count} experts.")
    return ExpertSizes(layers, count, top_k, config.count("moe_intermediate_size"), normalized, shared_width)


def sparse_layers(config: Fields) -> list[int]:
    """Those of a Qwen3 that have experts."""
    step, dense = config.count("decoder_sparse_step", 1), configs.whole_numbers(config, "mlp_only_layers", [])
    layers = range(step - 1, config.count("num_hidden_layers"), step) if config.get(_count_key(config), int) else ()
    return [index for index in layers if index not in dense]


def stored_layout(spec: DecoderSpec, stored: Mapping[str, StoredTensor]) -> ExpertLayout | None:
    """None if no tensor tells. Of the two fused tensors one may be square, and then the other does."""
    if spec.experts is None:
        return None
    hidden, width = spec.experts.width, spec.width
    fused = {"gate_up_proj": (2 * hidden, width), "down_proj": (width, hidden)}
    for name, tensor in stored.items():
        inner = name.partition(".experts.")[2]
        if inner[:1].isdigit():
            return ExpertLayout.ONE_BY_ONE
        if (shape := fused.get(inner)) and shape[0] != shape[1]:
            return ExpertLayout.FUSED_TRANSPOSED if tensor.shape[1:] == shape[::-1] else ExpertLayout.FUSED
    return None


def _count_key(config: Fields) -> str:
    """transformers saves the second in place of the published first."""
    return "num_experts" if config.values.get("num_local_experts") is None else "num_local_experts"

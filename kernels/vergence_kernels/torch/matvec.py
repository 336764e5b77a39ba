"""Products for a single row of the residual stream, each with the steps around it. The norm is an RMSNorm."""

from torch import Tensor

from .activation import Activation
from .experts import Routing, library_experts, route
from .matmul import library_linear
from .norm import Norm, add_norm
from .rotary import rotate_and_cache


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None) -> Tensor:
    """In float32. `x` may be in that too."""
    return library_linear(x.to(weight.dtype), weight, bias, activation).float()


def norm_project(
    residual: Tensor,
    norm: Norm,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    gated: bool = False,
) -> Tensor:
    return library_linear(add_norm(residual, norm), weight, bias, activation, gated)


def norm_project_rotate(
    residual: Tensor,
    norm: Norm,
    weight: Tensor,
    bias: Tensor | None,
    cos_sin: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
) -> Tensor:
    """`[1, query heads + 2 * KV heads, head size]`, as `rotate_and_cache` leaves it."""
    kv_heads, size = cache.shape[2:]
    qkv = norm_project(residual, norm, weight, bias).unflatten(1, (-1, size))
    rotate_and_cache(qkv, qkv.shape[1] - 2 * kv_heads, cos_sin, cache, slot_mapping)
    return qkv


def project_add(
    residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None, scale: Tensor | None = None
) -> None:
    """Adds the product to `residual` in place, multiplied by `scale`, one number a column."""
    branch = library_linear(x, weight, bias).float()
    residual += branch if scale is None else branch * scale


def experts_add(
    residual: Tensor,
    norm: Norm,
    router: Tensor,
    routing: Routing,
    inputs: Tensor,
    outputs: Tensor,
    activation: Activation,
) -> Tensor:
    """Adds a whole mixture of experts to `residual` in place. Returns the router's logits, in float32."""
    x = add_norm(residual, norm)
    logits = library_linear(x.float(), router.float())
    residual += library_experts(x, route(logits, routing), inputs, outputs, activation, ())[0]
    return logits

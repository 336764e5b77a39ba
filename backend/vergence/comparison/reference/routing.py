"""Makes every trace of a mixture of experts take the same routes.

Where two experts nearly tie, rounding decides between them. That choice then changes the token, and all that follow,
far more than rounding does. With the routes held equal the runs stay close, and the choice is judged apart.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Arrays = dict[str, np.ndarray]


class Routing:
    def __init__(self, routers: Mapping[str, nn.Module], routes: Arrays) -> None:
        """Both are by stage, `router.N`. Where `routes` has none that fit, the first trace's own are kept."""
        self._routers = routers
        self._routes = {stage: torch.from_numpy(ids).long() for stage, ids in routes.items()}

    @contextmanager
    def followed(self, near: Mapping[str, float]) -> Iterator[Arrays]:
        """Gives each router's logits, once the trace has run: the chosen experts', and last their best rival's.

        A rival that is within `near` of the weakest of the chosen takes its place.
        """
        seen: Arrays = {}

        def follow(stage: str, router: nn.Module, _: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            logits, weights, own = output
            ids = self._routes.get(stage, own).to(own.device)
            ids = self._routes[stage] = ids if ids.shape == own.shape and ids.max() < logits.shape[1] else own
            chosen, (rival, rival_id) = logits.gather(1, ids), logits.scatter(1, ids, -math.inf).max(1, keepdim=True)
            seen[stage] = torch.cat((chosen, rival), 1).double().cpu().numpy()
            if stage in near:
                weakest, place = chosen.min(1, keepdim=True)
                ids = ids.scatter(1, place, rival_id.where(weakest - rival <= near[stage], ids.gather(1, place)))
            shares = logits.softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32)).gather(1, ids)
            if getattr(router, "norm_topk_prob", True):
                shares /= shares.sum(1, keepdim=True)
            return logits, shares.to(weights.dtype), ids

        with ExitStack() as hooks:
            for stage, router in self._routers.items():
                hooks.enter_context(router.register_forward_hook(functools.partial(follow, stage)))
            yield seen


def is_router(module: nn.Module) -> bool:
    """From transformers 5 on, it returns its logits, the weights and the ids. One that takes all has no choice."""
    return type(module).__name__.endswith("TopKRouter") and module.top_k != module.num_experts


def margins(logits: np.ndarray) -> np.ndarray:
    """For each row, how far the weakest of the chosen is ahead of its rival. It is negative for a wrong choice."""
    return logits[:, :-1].min(axis=1) - logits[:, -1]


def router_noise(wide: np.ndarray, *rounded: np.ndarray) -> float:
    """The most that rounding moved one of a router's logits."""
    return max(float(np.abs(logits - wide).max()) for logits in rounded)


def near_ties(wide: Arrays, *rounded: Arrays) -> dict[str, float]:
    """For each router, the margin that rounding can close, by moving both logits. Empty if no margin is that small."""
    near = {stage: 2 * router_noise(logits, *(one[stage] for one in rounded)) for stage, logits in wide.items()}
    return near if any((margins(wide[stage]) <= margin).any() for stage, margin in near.items()) else {}

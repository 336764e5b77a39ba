"""Chooses the executor. It is apart from `__init__`, which a rank imports before it has begun to watch the app."""

import torch

from ..options import Options
from ..runtime.protocol import Executor
from .cluster import Cluster
from .distributed import DistributedExecutor
from .local import LocalExecutor


def create_executor(options: Options, device: torch.device, cluster: Cluster | None) -> Executor:
    alone = options.tp == 1 and cluster is None
    return LocalExecutor(device) if alone else DistributedExecutor(options, device, cluster)

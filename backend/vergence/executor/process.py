"""Starts a rank as a fresh interpreter. It never imports the user's script, so that needs no `__main__` guard."""

import os
import socket
import subprocess
import sys

ENTRY = "vergence.executor.rank_main"
SHARE_GPU = "VERGENCE_SHARE_GPU"


def shares_gpu() -> bool:
    """For tests: all of a machine's ranks use its first GPU."""
    return os.environ.get(SHARE_GPU) == "1"


def spawn(connection: socket.socket, rank: int, local_rank: int, local_ranks: int, loopback: bool) -> subprocess.Popen:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    if loopback:
        interface = "lo0" if sys.platform == "darwin" else "lo"
        environment |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    if shares_gpu():  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts
        environment |= {"NCCL_HOSTID": f"vergence-{rank}", "NCCL_IB_DISABLE": "1"}
    arguments = map(str, (connection.fileno(), rank, local_rank, local_ranks))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", ENTRY, *arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=2,  # standard output is the app's
        pass_fds=[connection.fileno()],
        start_new_session=True,  # Ctrl-C is for the app, which then stops its ranks
    )

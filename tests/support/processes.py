import psutil


def ranks_of(pid):
    """The rank processes below `pid`, in rank order."""
    children = [child for child in psutil.Process(pid).children(recursive=True) if alive(child.pid)]
    return sorted((child for child in children if "-P" in child.cmdline()), key=lambda child: child.cmdline()[-3])


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def listening(processes):
    return {c.laddr.ip for process in processes for c in process.net_connections() if c.status == psutil.CONN_LISTEN}

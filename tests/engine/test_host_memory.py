"""The budget for the host's memory: it is kept, it is fair, and no wait lasts for ever."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from vergence.errors import Cancelled, HostMemoryExceeded, Overloaded
from vergence.inputs.host_memory import HostMemory

SIZE = 2048  # of which 1,920 are for requests, and 1,680 for one


@pytest.fixture
def memory():
    return HostMemory(SIZE)


def holding(memory, size):
    """A request that is past its preparation."""
    lease = memory.lease()
    lease.reserve(size)
    lease.settle()
    return lease


def asking(lease, size, keep=0):
    """Whether a claim has been answered, without a thread to wait on it."""
    claim = lease._claim(keep, size)
    return lambda: claim is None or (claim.done() and claim.result() is None)


def test_only_what_cannot_fit_alone_is_refused(memory):
    with holding(memory, 1680) as lease, pytest.raises(HostMemoryExceeded, match="--host-memory") as refusal:
        lease.reserve(1)
    assert (refusal.value.needed, refusal.value.limit, memory.used) == (1681, 1680, 0)


def test_small_requests_pass_large_ones_but_cannot_starve_them(memory):
    running = holding(memory, 1000)
    large, later = asking(memory.lease(), 1600), asking(memory.lease(), 400)
    passing = []
    while asking(lease := memory.lease(), 0, keep=20)():
        passing.append(lease)
    assert (len(passing), large(), later()) == (15, False, False)
    running.close()
    assert large()


def test_a_full_budget_has_room_for_something_smaller(memory):
    for size in (500, 60, 7):
        while asking(lease := memory.lease(), size)():
            assert memory.used <= 1920
        lease.close()
    assert asking(memory.lease(), 1)()


def test_waiting_ends_on_cancel(memory):
    async def leave(lease):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(lease.areserve(1000), 0.01)
        waiting = asyncio.create_task((lease := memory.lease()).areserve(1000))
        await asyncio.sleep(0)
        assert memory.waiting == 1
        lease.cancel()
        with pytest.raises(Cancelled):
            await waiting

    with holding(memory, 1000):
        asyncio.run(leave(memory.lease()))
    assert (memory.used, memory.waiting) == (0, 0)


def test_bytes_that_exist_already_make_others_wait(memory):
    with memory.lease() as unread:
        unread.charge(1900)
        granted = asking(memory.lease(), 100)
        assert not granted()
    assert granted()
    unread.charge(5)
    assert memory.used == 100


def test_two_that_block_each_other_cost_the_later_one(memory):
    first, second = memory.lease(), memory.lease()
    first.reserve(300)
    second.reserve(300)
    granted = asking(first, 1300)
    with second, pytest.raises(Overloaded, match="--host-memory"), second.scratch(1300):
        pass
    assert granted()


@pytest.mark.parametrize("seed", range(4))
def test_random_requests_all_finish_within_the_budget(seed):
    """Bodies arrive in steps, and together are many times the budget. Only a request near its size may be refused."""
    memory, peak = HostMemory(1024 * SIZE), []

    def request(number):
        chance = random.Random(f"{seed} {number}")
        most = memory.size // chance.choice([2, 4, 16, 512])
        with memory.lease() as lease:
            for _ in range(3):
                lease.reserve(chance.randrange(most // 12))
            for _ in range(3):
                with lease.scratch(chance.randrange(most * 2 // 3), keep=chance.randrange(most // 40)):
                    peak.append(memory.used)
                    time.sleep(chance.random() / 2000)
            lease.settle()
            time.sleep(chance.random() / 1000)

    with ThreadPoolExecutor(40) as threads:
        list(threads.map(request, range(120), timeout=60))
    assert memory.size // 2 < max(peak) <= memory.size - memory.cache_bytes
    assert (memory.used, memory.waiting) == (0, 0)

import asyncio

import pytest
import torch

from kvtransfer import slots as module
from kvtransfer.slots import Slots
from kvtransfer.transfer import TransferError
from tests.support.cluster import until


class Link:
    def __init__(self, slots):
        self.slots, self.evictions = slots, []

    def evict(self, reason):
        self.evictions.append(reason)

    async def ask(self, count=1, size=16):
        """Gives a task for each lease, done if it was granted at once."""
        tasks = [asyncio.create_task(self.slots.take(self.evict, size)) for _ in range(count)]
        await asyncio.sleep(0)
        return tasks


@pytest.fixture
def slots():
    return Slots(torch.zeros(8, 16, dtype=torch.uint8))


async def test_each_greedy_link_leaves_half_and_a_link_with_none_goes_first(slots):
    asked = [await Link(slots).ask(8) for _ in range(4)]
    assert [sum(task.done() for task in tasks) for tasks in asked] == [4, 2, 1, 1]
    [late] = await Link(slots).ask()
    slots.release(first := asked[0][0].result())
    assert (await late).slots == first.slots


async def test_a_larger_piece_gets_adjacent_slots_and_is_not_overtaken(slots):
    leases = [(await Link(slots).ask())[0].result() for _ in range(8)]
    [wide], [narrow] = await Link(slots).ask(size=20), await Link(slots).ask()
    for index in (0, 3, 4):
        slots.release(leases[index])
    assert ((await wide).slots, len((await wide).data), (await narrow).slots) == (range(3, 5), 20, range(1))
    with pytest.raises(TransferError, match="129 bytes does not fit"):
        await slots.take(print, 129)


@pytest.mark.parametrize("was_granted", [False, True])
async def test_a_cancelled_wait_keeps_no_slot(slots, was_granted):
    [whole], [waiting] = await Link(slots).ask(size=128), await Link(slots).ask()
    waiting.cancel()
    if not was_granted:
        await asyncio.wait([waiting])
    slots.release(whole.result())
    await asyncio.wait([waiting])
    assert slots.used == 0


async def test_only_overdue_links_are_evicted_and_only_for_a_link_that_has_no_slot(slots, monkeypatch):
    monkeypatch.setattr(module, "_OVERDUE_SECONDS", 0.01)
    stuck, prompt = Link(slots), Link(slots)
    await stuck.ask(8)
    (await prompt.ask(size=64))[0].result().since += 3600
    await asyncio.sleep(0.05)
    assert not stuck.evictions
    await Link(slots).ask()
    await until(lambda: stuck.evictions)
    assert not prompt.evictions

"""Which adapter each of the device's slots holds. No I/O.

Only a running sequence holds a slot, and it waits for one with its blocks in hand. So whoever holds one
can always go on, and no two workers can wait for each other.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from kvengine.plan import NO_SLOT
from kvengine.sequence import Adapter, Sequence

# In calls of `assign`, which are about steps: how long batch work waits for a slot, and then keeps it.
_BATCH_WAIT, _BATCH_TURN = 256, 32


@dataclass(eq=False)
class _Slot:
    number: int
    adapter: Adapter | None = None
    is_loading: bool = False
    loaded_at: int = 0
    users: list[Sequence] = field(default_factory=list)


class LoraSlots:
    def __init__(self, count: int) -> None:
        self._slots = [*map(_Slot, range(count))]  # The least recently used first.
        self._by_adapter: dict[Adapter, _Slot] = {}
        self._loads: list[tuple[int, Adapter]] = []
        # It takes no new users, or busy adapters would keep a waiting one out for good.
        self._closing: _Slot | None = None
        self._turn = self._batch_served_at = 0

    @property
    def adapters(self) -> Iterable[Adapter]:
        return self._by_adapter

    @property
    def ready(self) -> list[Adapter]:
        return [adapter for adapter, slot in self._by_adapter.items() if not slot.is_loading]

    @property
    def is_loading(self) -> bool:
        return any(one.is_loading for one in self._slots)

    def take_loads(self) -> list[tuple[int, Adapter]]:
        """Each is a slot and its new adapter. Call `finish_load` for it."""
        loads, self._loads = self._loads, []
        return loads

    def finish_load(self, adapter: Adapter, *, has_failed: bool) -> None:
        (slot := self._by_adapter[adapter]).is_loading = False
        if has_failed:
            del self._by_adapter[adapter]
            slot.adapter = None

    def assign(self, oldest_first: Iterable[Sequence], coming: Iterable[Sequence]) -> None:
        """Gives slots to running sequences. Those that are `coming` only have idle ones filled for them."""
        self._turn += 1
        lacking = [one for one in oldest_first if one.lacks_adapter]
        # Interactive ones go first, except while batch work has waited too long.
        batch_first = self._turn - self._batch_served_at > _BATCH_WAIT
        starved = list[Sequence]()
        for sequence in sorted(lacking, key=lambda one: one.batch != batch_first):
            assert sequence.adapter
            if not (slot := self._by_adapter.get(sequence.adapter) or self._load(sequence.adapter)):
                starved.append(sequence)
                if batch_first or not sequence.batch:
                    self._closing = self._closing or min(self._slots, key=_busyness)
            elif sequence.lora_slot != NO_SLOT:
                sequence.lacks_adapter = slot.is_loading
            # All that have waited for a load share it, or each would need a load of its own.
            elif slot.is_loading or not (starved and slot is self._closing):
                sequence.lora_slot, sequence.lacks_adapter = slot.number, slot.is_loading
                slot.users.append(sequence)
        if not any(one.batch for one in starved):
            self._batch_served_at = self._turn
        if not (closing := self._closing) or not any(batch_first or not one.batch for one in starved):
            self._closing = None
            self._load_ahead(() if starved else coming)
        elif not all(one.batch for one in starved) and self._stops_batch_work(closing):
            self.assign(lacking, ())

    def release(self, sequence: Sequence) -> None:
        """A step in flight may still read the slot, but only for rows whose results are dropped."""
        if sequence.lora_slot != NO_SLOT:
            slot = next(one for one in self._slots if one.number == sequence.lora_slot)
            slot.users.remove(sequence)
            self._touch(slot)
            sequence.lora_slot, sequence.lacks_adapter = NO_SLOT, True

    def _stops_batch_work(self, slot: _Slot) -> bool:
        """Its sequences keep their KV. Returns whether the slot has become idle."""
        if (
            slot.is_loading
            or self._turn - slot.loaded_at < _BATCH_TURN
            or _busyness(slot)[0]
            or not slot.users
        ):
            return False
        for sequence in slot.users[:]:
            sequence.lacks_adapter = True
            if sequence.scheduled <= sequence.computed:  # Or a step in flight still needs the slot.
                self.release(sequence)
        return not slot.users

    def _load_ahead(self, coming: Iterable[Sequence]) -> None:
        wanted = dict.fromkeys(one.adapter for one in coming if one.adapter)
        for adapter in wanted:
            if adapter not in self._by_adapter:
                self._load(adapter, sparing=wanted)

    def _load(self, adapter: Adapter, sparing: Container[Adapter | None] = ()) -> _Slot | None:
        idle = (one for one in self._slots if not (one.users or one.is_loading or one.adapter in sparing))
        if slot := next(idle, None):
            if slot.adapter:
                del self._by_adapter[slot.adapter]
            self._by_adapter[adapter], slot.adapter, slot.is_loading = slot, adapter, True
            self._loads.append((slot.number, adapter))
            self._touch(slot)
            slot.loaded_at = self._turn
            if slot is self._closing:
                self._closing = None
        return slot

    def _touch(self, slot: _Slot) -> None:
        self._slots.remove(slot)
        self._slots.append(slot)


def _busyness(slot: _Slot) -> tuple[int, int]:
    return sum(not one.batch for one in slot.users), len(slot.users)

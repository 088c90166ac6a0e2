"""Which adapter each of the device's slots holds. No I/O.

Only a running sequence holds a slot, and it waits for one with its blocks in hand. So whoever holds one
can always go on, and no two workers can wait for each other.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from kvengine.plan import NO_SLOT
from kvengine.sequence import Adapter, Sequence


@dataclass(eq=False)
class _Slot:
    number: int
    adapter: Adapter | None = None
    is_loading: bool = False
    users: list[Sequence] = field(default_factory=list)


class LoraSlots:
    def __init__(self, count: int) -> None:
        self._slots = [*map(_Slot, range(count))]  # The least recently used first.
        self._by_adapter: dict[Adapter, _Slot] = {}
        self._loads: list[tuple[int, Adapter]] = []
        # It takes no new users, or busy adapters would keep a waiting one out for good.
        self._closing: _Slot | None = None

    @property
    def adapters(self) -> Iterable[Adapter]:
        return self._by_adapter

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
        is_starved = False
        for sequence in oldest_first:
            if not (sequence.lacks_adapter and sequence.adapter):
                continue
            if not (slot := self._by_adapter.get(sequence.adapter) or self._load(sequence.adapter)):
                self._closing = self._closing or min(self._slots, key=lambda one: len(one.users))
                is_starved = True
            elif sequence.lora_slot != NO_SLOT or not (is_starved and slot is self._closing):
                if sequence.lora_slot == NO_SLOT:
                    sequence.lora_slot = slot.number
                    slot.users.append(sequence)
                sequence.lacks_adapter = slot.is_loading
        if is_starved:
            return
        self._closing = None
        wanted = dict.fromkeys(one.adapter for one in coming if one.adapter)
        for adapter in wanted:
            if adapter not in self._by_adapter:
                self._load(adapter, sparing=wanted)

    def release(self, sequence: Sequence) -> None:
        """A step in flight may still read the slot, but only for rows whose results are dropped."""
        if sequence.lora_slot != NO_SLOT:
            slot = next(one for one in self._slots if one.number == sequence.lora_slot)
            slot.users.remove(sequence)
            self._touch(slot)
            sequence.lora_slot, sequence.lacks_adapter = NO_SLOT, True

    def _load(self, adapter: Adapter, sparing: Container[Adapter | None] = ()) -> _Slot | None:
        idle = (one for one in self._slots if not (one.users or one.is_loading or one.adapter in sparing))
        if slot := next(idle, None):
            if slot.adapter:
                del self._by_adapter[slot.adapter]
            self._by_adapter[adapter], slot.adapter, slot.is_loading = slot, adapter, True
            self._loads.append((slot.number, adapter))
            self._touch(slot)
            if slot is self._closing:
                self._closing = None
        return slot

    def _touch(self, slot: _Slot) -> None:
        self._slots.remove(slot)
        self._slots.append(slot)

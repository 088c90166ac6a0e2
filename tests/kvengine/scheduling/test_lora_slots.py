from kvengine.sampling.params import Sampling
from kvengine.scheduling.lora_slots import LoraSlots
from kvengine.sequence import Adapter, Sequence


def using(name):
    return Sequence(name, [0], 1, Sampling(max_tokens=1, seed=0), adapter=Adapter(name, ""))


def settle(slots, running, coming=()):
    """Returns the ids that were loaded."""
    slots.assign(running, coming)
    for _, adapter in (loads := slots.take_loads()):
        slots.finish_load(adapter, has_failed=False)
    slots.assign(running, coming)
    return [adapter.id for _, adapter in loads]


def test_the_least_recently_used_makes_way():
    slots, loaded = LoraSlots(2), []
    for name in "abacab":
        loaded += settle(slots, [sequence := using(name)])
        assert not sequence.lacks_adapter
        slots.release(sequence)
    assert loaded == [*"abcb"]


def test_busy_adapters_cannot_keep_a_waiting_one_out():
    slots, running = LoraSlots(2), [*map(using, "abbc")]
    settle(slots, running)
    running += map(using, "ab")
    assert not settle(slots, running)
    assert [one.key for one in running if one.lacks_adapter] == ["c", "a"]
    slots.release(running.pop(0))
    assert settle(slots, running) == ["c"]
    assert [one.key for one in running if one.lacks_adapter] == ["a"]


def test_a_sequence_that_is_still_arriving_holds_no_slot():
    slots, coming = LoraSlots(1), [using("a"), using("b")]
    assert settle(slots, [], coming) == ["a"]
    assert settle(slots, [own := using("c")], coming) == ["c"]
    assert not own.lacks_adapter

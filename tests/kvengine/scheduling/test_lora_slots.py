from kvengine.sampling.params import Sampling
from kvengine.scheduling.lora_slots import LoraSlots
from kvengine.sequence import Adapter, Sequence


def using(name, **traits):
    return Sequence(name, [0], 1, Sampling(max_tokens=1, seed=0), adapter=Adapter(name, ""), **traits)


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


def test_all_that_have_waited_for_an_adapter_share_its_load():
    slots, running = LoraSlots(1), [*map(using, "ab" * 8)]
    assert settle(slots, running) == ["a"]
    assert [one.key for one in running if not one.lacks_adapter] == ["a"] * 8


def test_batch_work_gives_its_slot_up_between_steps_and_still_gets_turns():
    slots, running, served = LoraSlots(1), [batch := using("a", batch=True)], []
    for _ in range(100):
        settle(slots, running)
    running.append(using("b"))
    batch.scheduled = 1
    assert not settle(slots, running)
    assert batch.lacks_adapter
    batch.computed = 1
    assert settle(slots, running) == ["b"]
    for _ in range(1000):  # Interactive requests overlap without a break.
        running.append(using("b"))
        if not running[1].lacks_adapter:
            slots.release(running.pop(1))
        settle(slots, running)
        served.append(not batch.lacks_adapter)
    assert 0.02 < sum(served) / len(served) < 0.25

"""Under adaptive placement, changes a worker's role when the mix of work has shifted for good. No I/O.

A role is only this router's preference, so routers need not agree, and the worker is not told.
"""

from router.dispatch.fleet import Fleet

# A shift must last this long, and so must the next.
_LASTING_SECONDS = 30
# In workers. Above a half, so that a mix between two splits does not swing between them.
_MISFIT = 0.75


class Roles:
    def __init__(self, now: float) -> None:
        self._direction, self._since = 0, now

    def follow(self, fleet: Fleet, now: float) -> None:
        """Each role keeps a worker."""
        prefillers = [one for one in fleet if one.role == "prefill" and one.is_open]
        decoders = [one for one in fleet if one.role == "decode" and one.is_open]
        both = prefillers + decoders
        prompts, streams = sum(one.prompt_share for one in both), sum(one.decode_share for one in both)
        direction = 0
        if prompts + streams > 1:  # What one worker could do says little of how to split several.
            misfit = len(both) * prompts / (prompts + streams) - len(prefillers)
            direction = (misfit > _MISFIT and len(decoders) > 1) - (misfit < -_MISFIT and len(prefillers) > 1)
        if direction != self._direction:
            self._direction, self._since = direction, now
        elif direction and now - self._since >= _LASTING_SECONDS:
            self._since, count = now, max(1, int(abs(misfit) / 2))
            # Those that already do most of the other kind of work.
            changing = sorted(
                decoders if direction > 0 else prefillers,
                key=lambda one: (direction * (one.decode_share - one.prompt_share), one.info.id),
            )
            for worker in changing[:count]:
                fleet.set_role(worker, "prefill" if direction > 0 else "decode")

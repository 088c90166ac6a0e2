"""How often a router asks its workers for news, so that any number of them cost the same to watch."""

import math
from functools import cache
from typing import NamedTuple

# So many workers share each such time: about 300 reports a second, which is a few hundredths of a core.
_WORKERS, _SECONDS = 16, 0.05
_ROOM_SPEED_UP = 10


class Pace(NamedTuple):
    """See `Pace` in worker.proto."""

    news_seconds: float = 0
    room_seconds: float = 0


@cache
def pace_for(workers: int, is_short_of_room: bool) -> Pace:
    seconds = _SECONDS * math.ceil(workers / _WORKERS)
    return Pace(seconds, seconds / _ROOM_SPEED_UP if is_short_of_room else seconds)

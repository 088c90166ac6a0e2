"""What a way of carrying KV provides. The receiver pulls, and only it writes its own memory."""

from collections.abc import AsyncGenerator, Callable
from typing import Protocol

from kvtransfer.move import Piece, Want

Pieces = AsyncGenerator[Piece, None]


class Transport(Protocol):
    def offer(self, source: Callable[[Want], Pieces]) -> None:
        """Answers other workers' pulls from `source`."""

    def pull(self, address: str, want: Want) -> Pieces:
        """Raises `MoveError` if the peer refuses or is lost. Closing it stops the transfer."""

    async def close(self) -> None: ...

"""Which workers a router may use. Any other would give wrong text under the served name. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass

from kvrelay.v1 import worker_pb2 as pb


@dataclass(frozen=True)
class Membership:
    tokenizer_id: str
    allows_dummy_weights: bool

    def why_refused(self, new: pb.WorkerInfo, members: Iterable[pb.WorkerInfo]) -> str | None:
        """A side with no tokenizer, or of a release that sent no id, cannot be compared."""
        if self.tokenizer_id and new.tokenizer_id not in ("", self.tokenizer_id):
            return (
                "its tokenizer's vocabulary differs from this router's; give both the same model, or give "
                "it another --served-model-name"
            )
        if _is_dummy(new) and not self.allows_dummy_weights:
            return "it has --load-format dummy, and this router does not"
        if any(_is_dummy(one) != _is_dummy(new) for one in members):
            return "real weights and those of --load-format dummy cannot serve under one name"
        return None


def _is_dummy(info: pb.WorkerInfo) -> bool:
    return (info.first_checkpoint or info.kv_traits.get("weights", "")).startswith("dummy")

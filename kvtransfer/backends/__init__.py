"""Transfer backends, one for each `--kv-transport`. They carry KV's bytes; requests and headers use gRPC.

Of `kvtransfer`, they may import only the rules and helpers, and not the links that use them.
"""

from kvtransfer.backends.base import Receiver, Sender
from kvtransfer.backends.collective import CollectiveReceiver, CollectiveSender
from kvtransfer.backends.inline import InlineReceiver, InlineSender
from kvtransfer.backends.one_sided import NixlReceiver, NixlSender
from kvtransfer.backends.shared import SharedReceiver, SharedSender

BACKENDS: dict[str, tuple[type[Sender], type[Receiver]]] = {
    "grpc": (InlineSender, InlineReceiver),
    "ipc": (SharedSender, SharedReceiver),
    "nixl": (NixlSender, NixlReceiver),
    "nccl": (CollectiveSender, CollectiveReceiver),
    "gloo": (CollectiveSender, CollectiveReceiver),
}

"""Takes tensors off the device, and puts them back. Each stays the same object, and so do its views."""

from torch import Tensor

from kvengine.platform.device import Device


class Offloading:
    def __init__(self, device: Device) -> None:
        self.weights: list[Tensor] = []
        self.pools: list[Tensor] = []  # Their values are dropped.
        self._device = device
        self._sizes: list[int] = []
        self._saved: list[Tensor] = []

    def offload(self) -> None:
        self._saved = [one.to("cpu", copy=True) for one in self.weights]
        self._sizes = [one.untyped_storage().nbytes() for one in self.weights + self.pools]
        self._free()

    def restore(self) -> None:
        try:
            for tensor, size in zip(self.weights + self.pools, self._sizes, strict=True):
                _resize(tensor, size)
        except RuntimeError:
            self._free()
            raise
        for tensor in reversed(self.weights):
            tensor.copy_(self._saved.pop())

    def _free(self) -> None:
        self._device.synchronize()
        for tensor in self.weights + self.pools:
            _resize(tensor, 0)
        self._device.give_back_memory()


def _resize(tensor: Tensor, size: int) -> None:
    if (storage := tensor.untyped_storage()).resizable():  # In the interpreter, NumPy may have a view of it.
        storage.resize_(size)

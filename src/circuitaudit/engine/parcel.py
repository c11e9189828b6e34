"""Sends many small index arrays to the device in one transfer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Sent = Callable[[], Tensor]  # gives the array on the device, as integers


class Parcel:
    """All that was added leaves together, when the first of it is asked for."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._waiting: list[NDArray[Any]] = []
        self._arrived: list[Tensor] = []

    def add(self, array: NDArray[Any]) -> Sent:
        number = len(self._arrived) + len(self._waiting)
        self._waiting.append(array)

        def sent() -> Tensor:
            if number >= len(self._arrived):
                self._send()
            return self._arrived[number].view(array.shape)

        return sent

    def _send(self) -> None:
        flat = np.concatenate([array.ravel() for array in self._waiting], dtype=np.int64)
        sizes = [array.size for array in self._waiting]
        self._arrived += torch.from_numpy(flat).to(self._device).split(sizes)
        self._waiting = []

"""An image that lacks only its last conversion, and so takes a third of the room on its way from a worker."""

from typing import Any

import numpy as np
import torch

from streamkit.augment import kernels
from streamkit.augment.kernels import Array


class Unscaled:
    """`packed` has 8-bit RGB, and `kind` is the class of the tensor that it stands for."""

    def __init__(self, packed: Array, scaling: Array, kind: type[torch.Tensor]) -> None:
        self.packed, self.scaling, self.kind = packed, scaling, kind

    @property
    def nbytes(self) -> int:
        """Of that tensor."""
        return 3 * self.packed.nbytes

    def scaled_into(self, memory: Array) -> Any:
        planes = memory.view(np.float32).reshape(3, -1)
        kernels.unpack(self.packed.ravel(), self.scaling, planes)
        tensor = torch.from_numpy(planes.reshape(3, *self.packed.shape))
        return tensor if self.kind is torch.Tensor else tensor.as_subclass(self.kind)

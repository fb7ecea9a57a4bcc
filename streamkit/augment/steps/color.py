"""Steps that change the values of pixels."""

import math
from typing import Any

import numpy as np
import torch

from streamkit.augment import kernels
from streamkit.augment.canvas import Canvas, ImageKind
from streamkit.augment.generators import Generators
from streamkit.augment.kernels import Array
from streamkit.augment.steps.base import ImageStep, fuses, per_channel, stand_in

_ADJUSTMENTS = ("brightness", "contrast", "saturation", "hue")


class ColorStep(ImageStep):
    """A transform of gray or RGB images, whose arithmetic differs between Pillow, v1 and v2."""

    def covers(self, canvas: Canvas) -> bool:
        return canvas.channels in (1, 3)

    def arithmetic(self, canvas: Canvas) -> tuple[int, bool]:
        """The last two arguments of the colour kernels."""
        if canvas.kind is ImageKind.PILLOW:
            return kernels.PILLOW, True
        return kernels.V2 if self.v2 else kernels.V1, canvas.eight_bit

    def gray(self, canvas: Canvas) -> Array:
        planes = canvas.edit()
        if canvas.channels == 1:
            return planes
        gray = np.empty_like(planes[:1])
        kernels.to_gray(planes.reshape(3, -1), gray.ravel(), *self.arithmetic(canvas))
        return gray


@fuses("ColorJitter")
class ColorJitterStep(ColorStep):
    """Changes brightness, contrast, saturation and hue, in a random order."""

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        order, spans = rng.permutation(4), (getattr(self.transform, name) for name in _ADJUSTMENTS)
        factors = tuple(math.nan if span is None else rng.uniform(span[0], span[1]) for span in spans)
        pixels = canvas.edit().reshape(canvas.channels, -1)
        kernels.jitter(pixels, order, factors, np.empty_like(pixels[0]), *self.arithmetic(canvas))

    def magnifies(self, eight_bit: bool) -> bool:
        return eight_bit


@fuses("Grayscale")
class GrayscaleStep(ColorStep):
    """Makes an RGB image gray, in one channel or three."""

    def covers(self, canvas: Canvas) -> bool:
        return canvas.channels == 3 and self.transform.num_output_channels in (1, 3)

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        canvas.replace(self.gray(canvas).repeat(self.transform.num_output_channels, axis=0))


@fuses("RandomGrayscale")
class RandomGrayscaleStep(ColorStep):
    """Sometimes makes an image gray, and keeps its channels."""

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        if self.chance(rng):
            canvas.edit()[...] = self.gray(canvas)


@fuses("RandomSolarize")
class SolarizeStep(ColorStep):
    """Sometimes inverts the values from a threshold up."""

    def covers(self, canvas: Canvas) -> bool:
        return super().covers(canvas) and 0 <= self.transform.threshold <= (255 if canvas.eight_bit else 1)

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        # This one transform of v1 compares its draw in double precision.
        if self.chance(rng) if self.v2 else rng.uniform() < self.transform.p:
            top = 255.0 if canvas.eight_bit else 1.0
            kernels.solarize(canvas.edit().ravel(), float(self.transform.threshold), top)

    def magnifies(self, eight_bit: bool) -> bool:
        # Only a threshold in the middle leaves no jump.
        return self.transform.threshold not in ((127.5, 128) if eight_bit else (0.5,))


@fuses("GaussianBlur")
class GaussianBlurStep(ImageStep):
    """Blurs down and then across, where torch does both in one convolution."""

    def covers(self, canvas: Canvas) -> bool:
        across, down = self.transform.kernel_size
        fits = across // 2 < canvas.shape[2] and down // 2 < canvas.shape[1]
        return bool(fits and min(across, down) > 1 and across % 2 == down % 2 == 1)

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        sigma = rng.uniform(self.transform.sigma[0], self.transform.sigma[1])
        across, down = self.transform.kernel_size
        planes = canvas.edit()
        padded = np.empty((planes.shape[1], planes.shape[2] + across - 1), np.float32)
        kernels.blur(planes, self._weights(across, sigma), self._weights(down, sigma), padded)
        if canvas.eight_bit:
            np.rint(planes, out=planes)

    def rounds_otherwise(self, canvas: Canvas) -> bool:
        return True

    def trial_shapes(self) -> list[tuple[int, int, int]]:
        across, down = self.transform.kernel_size
        return [(3, down // 2 + 9, across // 2 + 20), (1, down // 2 + 1, across // 2 + 1)]

    @staticmethod
    def _weights(size: int, sigma: float) -> Array:
        """From the centre outward. The smallest become zero, since denormal numbers are slow."""
        bell = [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(size // 2 + 1)]
        total = 2 * sum(bell) - 1
        return np.array([weight / total if weight > 1e-20 else 0 for weight in bell], np.float32)


@fuses("RandomErasing")
class RandomErasingStep(ImageStep):
    """Sometimes fills a random rectangle with a colour or with noise."""

    light = True

    def covers(self, canvas: Canvas) -> bool:
        fits = self._is_noise or per_channel(self.transform.value, canvas.channels) is not None
        return fits and (self.v2 or canvas.kind is ImageKind.TENSOR)

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        if not self.chance(rng):
            return
        transform, image = self.transform, stand_in(canvas.shape)
        if self.v2:
            params = self.make_params(canvas, rng)
            top, left, height, width, patch = (params[name] for name in "ijhwv")
        else:
            colour = per_channel(transform.value, canvas.channels)
            arguments = image, transform.scale, transform.ratio, colour and list(map(float, colour))
            top, left, height, width, patch = rng.call(transform.get_params, *arguments)
        # When no rectangle fits, v2 gives None and v1 the image itself.
        if patch is not None and patch is not image:
            patch = patch.to(torch.uint8) if canvas.eight_bit else patch
            canvas.edit()[:, top : top + height, left : left + width] = patch.numpy()

    @property
    def _is_noise(self) -> bool:
        return self.transform.value is None or isinstance(self.transform.value, str)


class _LazyTensor:
    """As much of a tensor as timm's erasing needs. Most images are not erased, and stay 8-bit."""

    dtype = torch.float32

    def __init__(self, canvas: Canvas) -> None:
        self._canvas = canvas

    def size(self) -> torch.Size:
        return torch.Size(self._canvas.shape)

    def __setitem__(self, where: Any, patch: torch.Tensor) -> None:
        self._canvas.edit()[where] = patch.numpy()  # torch's copy would wake all its threads


@fuses("timm.RandomErasing")
class TimmErasingStep(ImageStep):
    """timm's own code, on the canvas's planes."""

    light = True

    def covers(self, canvas: Canvas) -> bool:
        return (
            canvas.kind is ImageKind.TENSOR and not canvas.eight_bit and str(self.transform.device) == "cpu"
        )

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        self.call_redirected(_LazyTensor(canvas), rng)

    def call(self, value: Any, rng: Generators) -> Any:
        # It writes to its input, which may be a view of a shard.
        return self.call_redirected(value.clone() if isinstance(value, torch.Tensor) else value, rng)

"""What can be wrong with an image."""

from streamkit.units import GB


class ImageError(ValueError):
    """An image cannot be kept whole in the form asked for. The message completes "column 'x' ..."."""


def check_pixel_bytes(size: int) -> None:
    """Pillow limits the pixels of one page, but a small file can claim any number of pages and bands."""
    if size > 4 * GB:
        raise ImageError("is an image that unpacks to over 4GB; read it as 'bytes'")

"""A file on the local disk for what must wait, and does not fit in memory."""

import pickle
import tempfile
from contextlib import suppress
from typing import Any, Self

from streamkit.errors import StoreError


class ScratchFile:
    """Keeps values by their offset. The system removes it when its process ends, however that ends."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="streamkit-")  # noqa: SIM115
        self._end = 0

    def save(self, value: Any) -> int:
        """Add a value to the file. Returns the offset that `load` takes."""
        start = self._end
        try:
            self._file.seek(start)
            pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise StoreError(
                f"Cannot write a scratch file in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a "
                "folder with more room, and run again."
            ) from None
        self._end = self._file.tell()
        return start

    def load(self, offset: int) -> Any:
        self._file.seek(offset)
        return pickle.load(self._file)

    def close(self) -> None:
        with suppress(OSError):  # it tries again to write what a full disk refused
            self._file.close()

    def __getstate__(self) -> dict[str, Any]:
        return {}  # what holds it may go to another process, but the file cannot

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""Compiling fused transforms in the background, while the first shards download."""

import threading
from collections.abc import Sequence

from streamkit.augment.compiled import CompiledTransform, warm_up_quietly
from streamkit.read.stages.transform import Function


def warm_up_in_background(functions: Sequence[Function]) -> None:
    """Only for when the caller is about to wait for a sample.

    Numba imports modules and swaps the filters of `warnings`, and neither is safe beside the user's code.
    """
    if compiled := [f for f in functions if isinstance(f, CompiledTransform)]:
        threading.Thread(
            target=warm_up_quietly, args=[compiled], name="streamkit-compile", daemon=True
        ).start()

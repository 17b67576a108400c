"""Pictures, which need matplotlib and no display."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def drawing_to(path: str | os.PathLike[str], height: float) -> Iterator[Any]:
    """A new figure, which is saved when the block ends. `height` is in inches."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise RuntimeError("plots need matplotlib; run `pip install matplotlib`") from None
    figure, output = Figure(figsize=(11, height), dpi=110, layout="constrained"), Path(path)
    if output.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"{output} must end in the picture's format, such as .png, .svg or .pdf")
    yield figure
    try:
        figure.savefig(output)
    except OSError as error:
        raise ValueError(f"cannot write {output}: {error.strerror}") from error

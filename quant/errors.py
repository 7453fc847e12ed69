"""What is raised for a file, or a layer in it, that cannot be read with certainty."""

from __future__ import annotations

import os
from pathlib import Path

# A download that fails leaves a file short, or bytes that make no sense. It never drops or reshapes a tensor.
CONVERT_AGAIN = (
    "The program that wrote the file left it so. Use another release, or convert the unquantized model."
)
CHECK_THE_COPY = (
    "If the file's checksum differs from its publisher's, download it again. Otherwise use another release."
)
USE_ANOTHER = (
    "Use a release in fp8, int8, nvfp4, mxfp8 or GGUF, or make one from the unquantized model with "
    "`paged-quant convert`."
)


class LayoutError(ValueError):
    """One layer's tensors do not form a weight. The reader adds the file and the layer."""

    def __init__(self, problem: str, fix: str = CONVERT_AGAIN) -> None:
        super().__init__(problem, fix)
        self.problem, self.fix = problem, fix

    def __str__(self) -> str:
        return self.problem


class UnsupportedLayout(LayoutError):
    """The layer may be sound, but is in a form that is not read here."""

    def __init__(self, problem: str, fix: str = USE_ANOTHER) -> None:
        super().__init__(problem, fix)


class CheckpointError(ValueError):
    """Names the file, the layer if there is one, what is wrong and the likely fix."""

    def __init__(
        self, file: str | os.PathLike[str], problem: str, fix: str, layer: str | None = None
    ) -> None:
        super().__init__(os.fspath(file), problem, fix, layer)
        self.file, self.problem, self.fix, self.layer = os.fspath(file), problem, fix, layer

    def __str__(self) -> str:
        layer = f", layer {excerpt(self.layer, 200)}" if self.layer else ""
        return f"{excerpt(Path(self.file).name, 400)}{layer}: {self.problem.rstrip('.')}. {self.fix}"


class UnsupportedFile(CheckpointError):
    """Nothing shows that the file is damaged. It is of a kind that is not read here, but may be elsewhere."""


def first_line(error: BaseException) -> str:
    """Of a library's message, which may go on for pages."""
    return str(error).strip().partition("\n")[0]


def excerpt(value: object, limit: int = 80) -> str:
    """Text from a file, made safe for a one-line message."""
    text = value if isinstance(value, str) and value.isprintable() else ascii(value)
    return text if len(text) <= limit else text[:limit] + "..."

"""Progress reporting and cancellation for long-running operations."""

from collections.abc import Callable

ProgressCallback = Callable[[float, str], None]
"""A callback that receives the completed fraction and a description. It cancels by raising."""


def ignore_progress(fraction: float, description: str) -> None:
    """Ignore a progress update. This is the default progress callback."""

"""A finding, and the report blocks that list findings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from losspath.reporting.model import Block, Callout, Line, Paragraph, Section
lazy from losspath.reporting.text import render_section

NAMED_ROWS = 8
SCOPE_NOTE = "Checked: the loss arithmetic and the labels, not the model or the weight update."


class Finding(NamedTuple):
    """A fault or a convention that a diagnosis or an audit detected."""

    kind: str
    message: str
    rows: tuple[int, ...] = ()  # the first NAMED_ROWS affected positions
    lines: tuple[int, ...] = ()  # the location in the source of every affected document
    is_fault: bool = True  # False for a convention

    def as_record(self) -> dict[str, Any]:
        """Return the JSON fields. `lines` is omitted if it is empty."""
        record = {"kind": self.kind, "message": self.message}
        return record | {"lines": self.lines} if self.lines else record

    def __str__(self) -> str:
        return render_section(Section(build_finding_blocks([self])))


def build_finding_blocks(findings: Sequence[Finding], empty_message: str = "") -> list[Block]:
    """Return a block for each finding, or one with `empty_message` if there are none."""
    blocks: list[Block] = [Callout(item.kind, item.message, item.is_fault) for item in findings]
    return blocks or [Line(empty_message)]


def build_note_blocks(notes: Sequence[str]) -> list[Block]:
    """Return a block for each note: an observation that is not a fault."""
    return [Paragraph(f"Note: {note}", is_note=True) for note in notes]


def format_no_findings(has_targets: bool, include_scope: bool = True) -> str:
    """Return the message for an empty list of findings.

    `include_scope` appends SCOPE_NOTE. Pass False if a "right" verdict has already stated it.
    """
    if not has_targets:
        return "No findings, and no loss: there are no targets."
    return f"No findings. {SCOPE_NOTE}" if include_scope else "No findings."

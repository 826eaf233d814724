"""Interpret one cell of a table: as a name, a number, a boolean, or the label of a summary row."""

import re

from losspath.utils.errors import BadFile
from losspath.utils.formatting import normalize_unicode, quote_text

TARGET_NAMES = ("target", "targets", "label", "labels", "y_true", "true_label", "true_class",
                "target_id", "label_id", "ground_truth")  # fmt: skip
SUMMARY_LABEL = re.compile(
    r"(grand_?|sub_?|overall_|column_)?"
    r"(totals?|sum|mean|average|avg|median|std|stdev)(_?\(.*\))?[.:]?"
)
BOOLEANS = {"false": 0.0, "true": 1.0}
MIN_VOCABULARY_SIZE = 1000  # among this many classes, any word or numeral may be a class name


def normalize_key(name: str) -> str:
    """Normalize a name for comparison: NFKC, case-folded, with underscores between words."""
    if name.isascii() and name.isidentifier():  # fast path for the many names of a vocabulary
        return name.lower()
    return re.sub(r"[\s-]+", "_", normalize_unicode("NFKC", name).strip().casefold())


def parse_cell(cell: str) -> float | None:
    """Parse a number with a decimal point or comma. Return None if `cell` is not a number."""
    if not cell.isascii():
        cell = normalize_unicode("NFKC", cell).replace("−", "-").replace("∞", "inf")
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def build_summary_error(label: str, location: str) -> BadFile:
    """Return the error for a row of totals or means. `label` is empty if the row has none."""
    subject = f"{quote_text(label.strip())} marks" if label else "its numbers are"
    return BadFile(f"{location}: {subject} a summary of the other rows. Delete that line.")

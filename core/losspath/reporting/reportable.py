"""The base class of results that can be printed, displayed in a notebook and serialized."""

from abc import ABC, abstractmethod

from losspath.reporting.model import Report
lazy from losspath.reporting.html import render_html
lazy from losspath.reporting.json import render_json
lazy from losspath.reporting.text import render_text


class Reportable(ABC):
    """A result whose text, JSON and HTML are all rendered from one Report."""

    @abstractmethod
    def build_report(self) -> Report:
        """Return the content of this result."""

    def as_json(self) -> str:
        """Return this result as JSON, with null in place of NaN and infinity."""
        return render_json(self.build_report())

    def __str__(self) -> str:
        return render_text(self.build_report())

    def _repr_html_(self) -> str:
        return render_html(self.build_report())

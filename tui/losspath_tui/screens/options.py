"""An option list that tolerates input which arrives before it has been redrawn."""

from textual import events
from textual.widgets import OptionList


class GuardedOptionList(OptionList):
    """Ignores a click on an option that has since been removed, and paging before layout."""

    def on_click(self, event: events.Click) -> None:
        """Suppress the default handler if the clicked option index is out of range."""
        if event.style.meta.get("option", 0) >= self.option_count:
            event.prevent_default()

    def action_page_up(self) -> None:
        """Move up one page, unless the list is not laid out yet and so has no lines."""
        if self.scrollable_content_region:
            super().action_page_up()  # type: ignore[no-untyped-call]

    def action_page_down(self) -> None:
        """Move down one page, unless the list is not laid out yet and so has no lines."""
        if self.scrollable_content_region:
            super().action_page_down()  # type: ignore[no-untyped-call]

"""Messages posted to the app by worker threads and widgets."""

from collections.abc import Callable

from textual.message import Message

from losspath_tui.state.state import Action


class CallbackPosted(Message):
    """Asks the app to run `callback` on the UI thread."""

    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__()
        self.callback = callback


class ActionChosen(Message):
    """Asks the app to apply `action` to the state, in order with other input events."""

    def __init__(self, action: Action) -> None:
        super().__init__()
        self.action = action

from securebroker.recipes import Task, as_text


class Shorten(Task):
    """Cuts each event to a number of characters."""

    def __init__(self, length: int, *, mark: str = "...") -> None:
        self.length, self.mark = length, mark

    def apply(self, value):
        text = as_text(value)
        return text if len(text) <= self.length else text[: self.length] + self.mark

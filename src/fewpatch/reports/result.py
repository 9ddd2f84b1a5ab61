"""Result: what a command returns, and how a notebook shows it."""

from abc import ABC, abstractmethod
from html import escape
from typing import TYPE_CHECKING

from fewpatch.reports.pictures import chart

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN_ROWS = 10


class Result(ABC):
    """What a command returns. A notebook shows its summary, its plot, and the start of any `table`."""

    @abstractmethod
    def summary(self) -> str:
        """The text that the command prints."""

    @abstractmethod
    def plot(self) -> "Figure":
        """A new matplotlib figure of the result."""

    def _repr_html_(self) -> str:
        table = getattr(self, "table", None)
        rows = "" if table is None else table.to_html(max_rows=SHOWN_ROWS, index=False, border=0)
        text = f'<pre style="white-space: pre-wrap">{escape(self.summary())}</pre>'
        return f'{text}<img src="{chart(self.plot())}" alt="A plot of the result" style="max-width: 100%">{rows}'

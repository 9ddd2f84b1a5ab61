"""Filling in a report's template.

A template extends "base.html" and fills the blocks `title`, `lead` (a line under the title), `content` and, for
rules of its own, `style`. The value `notice`, if given, becomes a banner, and `methods` a last section. "parts.html"
and "scores.html" hold shared macros, and "style.css" names the classes there are. The filters are `percent`, `count`,
`decimals` and `rgb`.
"""

import math
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fewpatch import __version__
from fewpatch.storage.files import write_text


def write_report(path: Path, template: str, **values: object) -> None:
    """Fill in a template and write the page. All values are escaped."""
    environment = Environment(
        loader=PackageLoader("fewpatch.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=_percent, count="{:,}".format, decimals=_decimals, rgb=_rgb)
    defaults = {"notice": None, "methods": None, "fewpatch_version": __version__}
    page = environment.get_template(template).render(defaults | values)
    write_text(path, page)


def _percent(share: float | None, digits: int = 1) -> str:
    return "–" if share is None or math.isnan(share) else f"{share:.{digits}%}"


def _decimals(value: float | None, digits: int = 3) -> str:
    return "–" if value is None or math.isnan(value) else f"{value:,.{digits}f}"


def _rgb(colour: Sequence[int]) -> str:
    return "#{:02x}{:02x}{:02x}".format(*colour)

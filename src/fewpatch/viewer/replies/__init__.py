"""A session as the page needs it: JSON values, and bytes where there is one for every tile of a slide."""

from typing import Any

Json = dict[str, Any]

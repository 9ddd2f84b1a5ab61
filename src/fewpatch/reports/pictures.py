"""Pictures and charts as data: URIs, and contact sheets."""

import base64
import io
import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageDraw, ImageFont, ImageOps

from fewpatch.reports.fonts import load_plain_font

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Picture = npt.NDArray[np.uint8] | Image.Image

_PICTURE_PX, _GAP_PX, _LINE_PX, _FONT_PX = 144, 8, 15, 11


def picture(pixels: Picture) -> str:
    """An (h, w, 3) picture as JPEG, or one with transparency as PNG."""
    image, file = _to_image(pixels), io.BytesIO()
    if image.has_transparency_data:
        image.save(file, "PNG")
        return _to_uri("png", file)
    image.convert("RGB").save(file, "JPEG", quality=88, subsampling=0)
    return _to_uri("jpeg", file)


def chart(figure: "Figure") -> str:
    """The figure as SVG. The browser sets its words, so any script shows, and a `$` in them is only a dollar."""
    import matplotlib
    from matplotlib.text import Text

    for axes in figure.axes:  # tick labels exist only once they are asked for
        axes.get_xticklabels(which="both")
        axes.get_yticklabels(which="both")
    for text in figure.findobj(Text):
        text.set_parse_math(text.get_text().startswith(r"$\mathdefault"))  # a logarithmic axis's own powers of ten
    file = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fewpatch"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from")
        figure.savefig(file, format="svg", bbox_inches="tight", metadata={"Date": None})
    return _to_uri("svg+xml", file)


def contact_sheet(
    pixels: Sequence[Picture] | npt.NDArray[np.uint8], captions: Sequence[str], columns: int = 8
) -> Image.Image:
    """Pictures in rows, each above its caption of one or more lines. A line that is too long loses its middle.

    The font has Latin, Greek and Cyrillic letters only, so start each caption with a number that a table explains.
    """
    font = load_plain_font(_FONT_PX)
    lines = [caption.splitlines() for caption in captions]
    columns = max(min(columns, len(lines)), 1)
    width, height = _PICTURE_PX + _GAP_PX, _PICTURE_PX + _GAP_PX + _LINE_PX * max(map(len, lines), default=0)
    sheet = Image.new("RGB", (columns * width + _GAP_PX, math.ceil(len(lines) / columns) * height + _GAP_PX), "white")
    pen = ImageDraw.Draw(sheet)
    for index, (one, caption) in enumerate(zip(pixels, lines, strict=True)):
        left, top = _GAP_PX + index % columns * width, _GAP_PX + index // columns * height
        sheet.paste(ImageOps.pad(_to_image(one), (_PICTURE_PX, _PICTURE_PX), color="white"), (left, top))
        for row, line in enumerate(caption):
            pen.text((left, top + _PICTURE_PX + 2 + row * _LINE_PX), _shorten(line, font), "#222222", font)
    return sheet


def _shorten(line: str, font: ImageFont.FreeTypeFont) -> str:
    kept = min(len(line) // 2, _PICTURE_PX // 4)
    while font.getlength(line) > _PICTURE_PX and kept > 1:
        kept -= 1
        line = f"{line[:kept]}…{line[-kept:]}"
    return line


def _to_image(pixels: Picture) -> Image.Image:
    return pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)


def _to_uri(kind: str, file: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"

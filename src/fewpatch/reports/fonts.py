"""Fonts for names in pictures, which may be in any script."""

import importlib.util
from functools import cache
from pathlib import Path

from PIL import ImageFont

# Pillow looks for these in the system's font folders: Linux's, Windows' and macOS's fonts for other scripts.
_SYSTEM_FONTS = (
    *("NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "DroidSansFallbackFull.ttf"),
    *("msyh.ttc", "YuGothR.ttc", "malgun.ttf", "Nirmala.ttf", "LeelawUI.ttf"),
    *("Arial Unicode.ttf", "Hiragino Sans GB.ttc"),
)


def load_plain_font(size_px: int) -> ImageFont.FreeTypeFont:
    """DejaVu Sans, which comes with matplotlib. It is found without importing that, which is slow."""
    spec = importlib.util.find_spec("matplotlib")
    assert spec and spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size_px)


@cache
def choose_font(text: str, size_px: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """The text with a font that has all its letters. If none has, the missing ones are spelt as [U+816B]."""
    plain = load_plain_font(size_px)
    missing = _missing(plain, text)
    if not missing:
        return text, plain
    for name in _SYSTEM_FONTS:
        try:
            font = ImageFont.truetype(name, size_px)
        except OSError:
            continue
        if not _missing(font, text):
            return text, font
    return "".join(f"[U+{ord(letter):04X}]" if letter in missing else letter for letter in text), plain


def _missing(font: ImageFont.FreeTypeFont, text: str) -> set[str]:
    """The letters that the font draws as its empty box."""
    box = bytes(font.getmask("\uffff"))
    return {letter for letter in set(text) if bytes(font.getmask(letter)) == box and not letter.isspace()}

"""Finding the file that a row of a label table names."""

import os
from functools import cache
from pathlib import Path, PureWindowsPath

from fewpatch.console import listed
from fewpatch.errors import InputError
from fewpatch.patches.identity import fold_name, spell_file_name
from fewpatch.slides.readers.formats import FOREIGN_FORMATS, SCANNER_SUFFIXES, is_slide
from fewpatch.slides.readers.images import IMAGE_SUFFIXES


def _is_source(path: Path) -> bool:
    try:
        return path.is_file() or (path.is_dir() and is_slide(path))
    except OSError:  # a name too long to be a file's, or a folder that may not be entered
        return False


class FileFinder:
    """Finds the file that a sheet's cell means, as Windows or macOS would, and with or without its extension."""

    def __init__(self, table_path: Path) -> None:
        self.home = table_path.parent
        self.moved: list[str] = []
        self._table_path = table_path
        self._entries = cache(self._list)
        # Kaggle keeps the images of train_labels.csv in train/.
        stem = fold_name(table_path.stem)
        alike = (stem, stem.removesuffix("labels").rstrip(" _-"), f"{stem}_images", "images")
        self._roots = [
            str(self.home),
            *dict.fromkeys(p for n in alike for p in self._entries(str(self.home)).get(n, ())),
        ]

    def find(self, name: str) -> str:
        """The absolute path, or "" if there is none."""
        if not name or "\0" in name:
            return ""
        if _is_source(self.home / name):
            return absolute_path(self.home / name)
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if not PureWindowsPath(name).root:
            return self._search(name, parts)
        for start in range(len(parts)):  # the sheet was written on another machine, or moved with its files
            found = self._search(name, parts[start:])
            if found:
                self.moved.append(found)
                return found
        return ""

    def _search(self, name: str, parts: list[str]) -> str:
        for root in self._roots:
            paths = [root]
            for part in parts:
                paths = [path for folder in paths for path in self._entries(folder).get(fold_name(part), ())]
            paths = [path for path in paths if _is_source(Path(path))]
            if len(paths) > 1:
                raise InputError(f"{self._table_path}: {name!r} could be {listed(paths)}. Give the exact file name.")
            if paths:
                return paths[0]
        return ""

    @staticmethod
    def _list(folder: str) -> dict[str, list[str]]:
        """A folder's entries by name, and its images and slides by stem too."""
        entries = {"..": [str(Path(folder).parent)]}
        try:
            paths = sorted(Path(folder).iterdir())
        except OSError:
            return entries
        for path in paths:
            for name in spell_file_name(path.name):
                entries.setdefault(name, []).append(str(path))
        return entries


DATA_SUFFIXES = IMAGE_SUFFIXES | SCANNER_SUFFIXES | set(FOREIGN_FORMATS)


def absolute_path(path: Path | str) -> str:
    """Links are not resolved: a slide's annotations lie beside the link that the user made."""
    return os.path.abspath(path)  # noqa: PTH100

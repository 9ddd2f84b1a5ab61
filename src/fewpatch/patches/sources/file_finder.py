"""Finding the file that a row of a label table names."""

import os
from collections.abc import Collection
from functools import cache
from pathlib import Path, PureWindowsPath

from fewpatch.console import listed
from fewpatch.errors import InputError
from fewpatch.patches.identity import drop_series, find_lone_numbers, fold_name, fold_number, spell_file_name
from fewpatch.slides.feature_files import FEATURES_SUFFIX
from fewpatch.slides.readers.formats import FOREIGN_FORMATS, SCANNER_SUFFIXES, is_slide
from fewpatch.slides.readers.images import IMAGE_SUFFIXES


def _is_source(path: Path) -> bool:
    try:
        return path.is_file() or (path.is_dir() and is_slide(path))
    except OSError:  # a name too long to be a file's, or a folder that may not be entered
        return False


class FileFinder:
    """Finds the file that a table's cell means, as Windows or macOS would, and with or without its extension."""

    def __init__(self, table_path: Path) -> None:
        self.home = table_path.parent
        self.moved: dict[str, str] = {}  # files found for absolute paths that led nowhere, with those paths
        self._table_path = table_path
        self._entries, self._numbers = cache(self._list), cache(self._list_numbers)
        # Kaggle keeps the images of train_labels.csv in train/.
        stem = fold_name(table_path.stem)
        alike = (stem, stem.removesuffix("labels").rstrip(" _-"), f"{stem}_images", "images", "slides")
        self._roots = [
            str(self.home),
            *dict.fromkeys(p for n in alike for p in self._entries(str(self.home)).get(n, ())),
        ]

    def find_all(self, names: Collection[str]) -> dict[str, str]:
        """The absolute path for each name of the table, or "" if there is none.

        Failing all else, 7 finds 007.png, unless the table has both numbers or another row names that file.
        """
        found = {name: self._find(name) or self._find_image(name) for name in names}
        named = set(found.values())
        for name in sorted(find_lone_numbers(names)):
            if not found[name]:
                paths = [path for root in self._roots for path in self._numbers(root).get(fold_number(name), ())]
                found[name] = self._choose(name, [path for path in paths if path not in named])
        return found

    def _find_image(self, name: str) -> str:
        return "" if drop_series(name) == name else self._find(drop_series(name))

    def _find(self, name: str) -> str:
        if not name or "\0" in name:
            return ""
        if _is_source(self.home / name):
            return absolute_path(self.home / name)
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if not PureWindowsPath(name).root:
            return self._search(name, parts)
        for start in range(len(parts)):  # the table was written on another machine, or moved with its files
            found = self._search(name, parts[start:])
            if found:
                other = self.moved.setdefault(found, name)
                if fold_name(other).rpartition("/")[0] != fold_name(name).rpartition("/")[0]:
                    raise InputError(f"{self._table_path}: {found} could be {other} or {name}. Correct those paths.")
                return found
        return ""

    def _search(self, name: str, parts: list[str]) -> str:
        for root in self._roots:
            paths = [root]
            for part in parts:
                paths = [path for folder in paths for path in self._entries(folder).get(fold_name(part), ())]
            found = self._choose(name, paths)
            if found:
                return found
        return ""

    def _choose(self, name: str, paths: list[str]) -> str:
        paths = [path for path in paths if _is_source(Path(path))]
        if len(paths) > 1:
            raise InputError(f"{self._table_path}: {name!r} could be {listed(paths)}. Give the exact file name.")
        return paths[0] if paths else ""

    def _list_numbers(self, folder: str) -> dict[str, list[str]]:
        numbers: dict[str, list[str]] = {}
        for name, paths in self._entries(folder).items():
            numbers.setdefault(fold_number(name), []).extend(paths)
        return numbers

    @staticmethod
    def _list(folder: str) -> dict[str, list[str]]:
        """A folder's entries by name, and its images and slides by stem too."""
        entries = {"..": [str(Path(folder).parent)]}
        try:
            paths = sorted(path for path in Path(folder).iterdir() if path.suffix != FEATURES_SUFFIX)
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

"""Slide identity: what a slide is called, and which slide a name in a user's table means."""

import itertools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from fewpatch.slides.readers.formats import SCANNER_SUFFIXES
from fewpatch.slides.readers.images import IMAGE_SUFFIXES
from fewpatch.slides.slide import slide_name
from fewpatch.storage.files import fit_name, repair_name

NameParts = tuple[str, ...]


def fold_name(name: str) -> str:
    """A name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", repair_name(name)).casefold()


def spell_file_name(name: str) -> list[str]:
    """The folded ways to write a file's name, the fullest first: a.ome.tif, a.ome and a."""
    spellings = [fold_name(name)]
    stem, _, extension = spellings[0].rpartition(".")
    if stem and f".{extension}" in IMAGE_SUFFIXES | SCANNER_SUFFIXES:
        spellings.append(stem)
    return list(dict.fromkeys([*spellings, spellings[-1].removesuffix(".ome")]))


def name_slides(paths: Sequence[Path], reserved: Collection[str] = ()) -> list[str]:
    """A distinct name for each slide: its stem, or for namesakes the path below their common folder, as P1_HE.svs.

    No name is one of the folded names `reserved`.
    """
    names = [slide_name(path) for path in paths]
    namesakes = defaultdict(list)
    for index, name in enumerate(names):
        namesakes[fold_name(name)].append(index)
    for same in namesakes.values():
        if len(same) > 1:
            root = os.path.commonpath([paths[index].parent for index in same])
            for index in same:
                names[index] = "_".join(paths[index].relative_to(root).parts)
    taken = set(reserved)
    for index, path in enumerate(paths):
        longer = f"{path.parent.name}_{path.name}"
        choices = itertools.chain([names[index], longer], (f"{longer}-{number}" for number in itertools.count(2)))
        fitted = (fit_name(repair_name(name)) for name in choices)
        names[index] = next(name for name in fitted if fold_name(name) not in taken)
        taken.add(fold_name(names[index]))
    return names


class Match(NamedTuple):
    """The slides that a name may mean, by their places in a SlideIndex. A closer match has a higher `closeness`."""

    slides: frozenset[int]
    closeness: tuple[int, int]


class SlideIndex:
    """Finds slides by id, file name, stem or path, in any case and with either kind of slash.

    `ids` holds the ids that each slide goes by, and `paths` its file, or "" if it has none.
    """

    def __init__(self, ids: Sequence[Sequence[str]], paths: Sequence[str]) -> None:
        self._meanings: dict[NameParts, set[int]] = defaultdict(set)
        for slide, (own_ids, path) in enumerate(zip(ids, paths, strict=True)):
            for ending, _ in _list_endings(path):
                self._meanings[ending].add(slide)
            for own_id in filter(None, own_ids):
                whole = PureWindowsPath(fold_name(own_id)).parts
                for ending, _ in _list_endings(own_id):
                    if len(ending) == len(whole):  # an id such as 12/345 is no path, so 345 is not a part of it
                        self._meanings[ending].add(slide)

    def find(self, name: str) -> Match:
        """The slides that share the longest ending with `name`; none if nothing does."""
        for ending, closeness in _list_endings(name):
            if ending in self._meanings:
                return Match(frozenset(self._meanings[ending]), closeness)
        return Match(frozenset(), (0, 0))


def _list_endings(path: str) -> Iterator[tuple[NameParts, tuple[int, int]]]:
    """A path's parts, then those without its first folder, and so on; each with every spelling of the file's name."""
    parts = PureWindowsPath(fold_name(path)).parts
    for start in range(len(parts)):
        for rank, spelling in enumerate(spell_file_name(parts[-1])):
            yield (*parts[start:-1], spelling), (len(parts) - start, -rank)

"""Slide identity: what a slide is called, and which slide a name in a user's table means."""

import itertools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from fewpatch.slides.feature_files import FEATURES_SUFFIX
from fewpatch.slides.readers.formats import SCANNER_SUFFIXES
from fewpatch.slides.readers.images import IMAGE_SUFFIXES
from fewpatch.slides.slide import slide_name
from fewpatch.storage.files import fit_name, repair_name

NameParts = tuple[str, ...]

_NUMBER = re.compile(r"0*(\d+)(\.0)?")
# QuPath adds the name of the image within a file: "a.ome.tif - Image0". Labels and scenes have frames of their own.
_SERIES = re.compile(
    r"(.+?\.[a-z]\w+) - (?!.*\b(?:label|macro|overview|preview|thumbnail|scene)\b).+|(.+) - (?:image|series) ?\d+", re.I
)


def fold_name(name: str) -> str:
    """A name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", repair_name(name)).casefold()


def fold_number(name: str) -> str:
    """A name as it comes back from a spreadsheet: 7 for 007 or 7.0. Other names stay as they are."""
    number = _NUMBER.fullmatch(name)
    return number[1] if number else name


def find_lone_numbers(names: Iterable[str]) -> set[str]:
    """The names that are numbers, and which `fold_number` makes equal to no other: not 7, if 007 is there too."""
    numbers = set(filter(_NUMBER.fullmatch, names))
    counts = Counter(map(fold_number, numbers))
    return {name for name in numbers if counts[fold_number(name)] == 1}


def drop_series(name: str) -> str:
    """The file's name in QuPath's name for an image. Other names stay as they are."""
    series = _SERIES.fullmatch(name)
    return (series[1] or series[2]) if series else name


def spell_file_name(name: str) -> list[str]:
    """The folded ways to write a file's name, the fullest first: a.ome.tif, a.ome and a."""
    spellings = [fold_name(name)]
    stem, _, extension = spellings[0].rpartition(".")
    if stem and f".{extension}" in IMAGE_SUFFIXES | SCANNER_SUFFIXES | {FEATURES_SUFFIX}:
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

    `ids` holds the ids that each slide goes by, and `paths` its file, or "" if it has none. `home` is the absolute
    folder of the table whose names are looked up.
    """

    def __init__(self, ids: Sequence[Sequence[str]], paths: Sequence[str], home: Path) -> None:
        self._paths, self._home = paths, home
        self._meanings: dict[NameParts, set[int]] = defaultdict(set)
        for slide, (own_ids, path) in enumerate(zip(ids, paths, strict=True)):
            for ending, _ in _list_endings(path):
                self._meanings[ending].add(slide)
            for own_id in filter(None, own_ids):
                whole = PureWindowsPath(fold_name(own_id)).parts
                for ending, _ in _list_endings(own_id):
                    if len(ending) == len(whole):  # an id such as 12/345 is no path, so 345 is not a part of it
                        self._meanings[ending].add(slide)
        self._numbers: dict[str, set[int]] = defaultdict(set)
        for ending, slides in self._meanings.items():
            if len(ending) == 1:
                self._numbers[fold_number(ending[0])] |= slides

    def find_all(self, names: Sequence[str]) -> list[Match]:
        """For each name of a table, the slides that share the longest ending with it; none if nothing does.

        Failing that, 7 finds 007 and 007 finds 7, unless the table has both or another row names that slide.
        """
        matches = {name: self._find(name) for name in set(names)}
        named = {slide for match in matches.values() for slide in match.slides}
        for name in find_lone_numbers(names):
            if not matches[name].slides:
                matches[name] = Match(frozenset(self._numbers.get(fold_number(name), set()) - named), (0, 0))
        return [matches[name] for name in names]

    def _find(self, name: str) -> Match:
        for ending, closeness in _list_endings(name):
            if ending in self._meanings:
                meant = (slide for slide in self._meanings[ending] if self._may_have_moved(name, slide, len(ending)))
                return Match(frozenset(meant), closeness)
        return Match(frozenset(), (0, 0))

    def _may_have_moved(self, name: str, slide: int, shared: int) -> bool:
        """Whether the folders above the `shared` last parts differ only as a cohort's do once it is moved.

        They name different slides if the slide's is below the table, or the two are neighbours or numbered alike.
        """
        theirs, ours = PureWindowsPath(name).parts[:-shared], Path(self._paths[slide]).parts[:-shared]
        if not theirs or not ours or theirs[-1] == ".." or PureWindowsPath(theirs[-1]).anchor:
            return True
        folder = Path(*ours)
        numbered_alike = re.sub(r"\d+", "0", fold_name(theirs[-1])) == re.sub(r"\d+", "0", fold_name(folder.name))
        is_neighbour = os.path.isdir(folder.parent / theirs[-1])  # noqa: PTH112 - Path.is_dir raises on a long name
        return not (self._home in folder.parents or numbered_alike or is_neighbour)


def _list_endings(path: str) -> Iterator[tuple[NameParts, tuple[int, int]]]:
    """A path's parts, then those without its first folder, and so on; each with every spelling of the file's name."""
    parts = PureWindowsPath(fold_name(path)).parts
    for start in range(len(parts)):
        for rank, spelling in enumerate(spell_file_name(parts[-1])):
            yield (*parts[start:-1], spelling), (len(parts) - start, -rank)

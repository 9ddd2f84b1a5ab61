"""Which annotation file is which slide's, for a whole cohort at once, and which files would go unused."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fewpatch.console import listed
from fewpatch.errors import InputError
from fewpatch.patches.identity import drop_series, fold_name, spell_file_name
from fewpatch.patches.sources.file_finder import absolute_path
from fewpatch.slides.annotations.files import ANNOTATION_SUFFIX, sniff_format
from fewpatch.slides.readers.formats import is_slide
from fewpatch.slides.readers.images import IMAGE_SUFFIXES
from fewpatch.storage.outputs import OWNERS_RECORD, read_owners

_ADDED_WORD = re.compile(r"[ ._-]+(annotations?|annotated|objects|rois?|labels|masks?)$", re.I)
_MASK = re.compile(r"(^|[ ._-])(annotations?|labels|masks?)$", re.I)
_NOT_SEARCHED = ("fewpatch-labels", "__MACOSX", "@eaDir", "$RECYCLE.BIN")

_UNREAD = "in a format that fewpatch does not read", "Export QuPath GeoJSON, ASAP XML or ImageScope XML instead"
_UNMATCHED = "named after no slide near them", "Name each after its slide, as case.geojson beside case.svs"
_OVERRULED = "overruled by a file beside the slide", "Keep one file for each slide"
_OUTSIDE = "in a folder outside the data", "Put them beside their slides, or give the folder that holds both"

_Key = tuple[Path, str | None, str]  # a folder; where below it (see `_SlidesByFolder`); a folded name


@dataclass
class AnnotationFiles:
    """The file of each slide, why some slides have no certain one, and the unused files by cause and remedy."""

    matched: dict[Path, Path] = field(default_factory=dict)
    ambiguous: dict[Path, str] = field(default_factory=dict)
    unused: dict[tuple[str, str], list[Path]] = field(default_factory=lambda: defaultdict(list))

    def find(self, slide: Path) -> Path | None:
        """The annotation file of the slide at this absolute path, if it has one. InputError if that is uncertain."""
        if slide in self.ambiguous:
            raise InputError(f"{slide}: {self.ambiguous[slide]}")
        return self.matched.get(slide)

    def describe_unused(self) -> list[str]:
        """A sentence for each cause, with the files and the remedy."""
        return [
            f"annotation files go unused, as they are {cause}: {listed(paths)}. {remedy}, and move away what is left."
            for (cause, remedy), paths in self.unused.items()
        ]


def match_annotations(data: Path, slides: Sequence[Path]) -> AnnotationFiles:
    """Match annotation files to slides by name, in time linear in the files.

    A file belongs to the nearest slide that it names, in any case or Unicode form. fewpatch's outputs are passed over.

    Args:
        data: A folder, all of which is searched. For a slide or a label table, its folder and those of the slides
            are searched with their direct subfolders, and the files of other slides there are left alone.
        slides: Absolute paths.
    """
    if not slides:
        return AnnotationFiles()
    data, chosen = Path(absolute_path(data)), set(slides)
    is_folder = data.is_dir() and data not in chosen
    folders = [data] if is_folder else sorted({data.parent, *(slide.parent for slide in slides)})
    holders = {folder for slide in slides for folder in slide.parents}
    paths = sorted({path for folder in folders for path in _walk(folder, math.inf if is_folder else 1, holders)})
    formats = {path: kind for path, kind in zip(paths, map(sniff_format, paths), strict=True) if kind}
    named = {fold_name(stem) for path in formats for stem in _spell_stem(path)}
    others = [path for path in paths if named.intersection(spell_file_name(path.name)) and path.suffix != ".dcm"]
    index = _SlidesByFolder(chosen.union(filter(is_slide, others)))

    found, claims = AnnotationFiles(), defaultdict[Path, list[Path]](list)
    for candidates, files in index.group(formats):
        ours = [slide for slide in candidates if slide in chosen]
        if candidates and not ours:
            continue
        readable = [path for path in files if formats[path] == "readable"]
        for path in files:
            if formats[path] != "readable" or not ours:
                found.unused[_UNMATCHED if formats[path] == "readable" else _UNREAD].append(path)
        if len(ours) == 1 and len({slide.parent for slide in candidates}) == 1:
            claims[ours[0]] += readable
        elif readable:
            remedy = "Put it beside its slide, under that slide's whole name, as case.svs.geojson"
            found.ambiguous |= dict.fromkeys(ours, f"{readable[0]} could annotate {listed(candidates)}. {remedy}.")
    for slide, files in claims.items():
        _choose_file(found, slide, files)

    bare = chosen - found.matched.keys()
    masks = [path for path in paths if _is_mask(path)]
    outside = [path for path in _list_sibling_annotations(folders, holders) if path not in formats]
    for cause, files in (_UNREAD, masks), (_OUTSIDE, outside):
        for candidates, alike in index.group(files):
            if bare.intersection(candidates).difference(alike):
                found.unused[cause] += alike
    return found


def _choose_file(found: AnnotationFiles, slide: Path, files: list[Path]) -> None:
    nearest = [path for path in files if path.parent == slide.parent] or files
    if len(nearest) > 1:
        names = listed(os.path.relpath(path, slide.parent) for path in sorted(nearest))
        found.ambiguous[slide] = f"each of {names} could be its annotations. Keep one."
    elif nearest:
        found.matched[slide] = nearest[0]
        if len(files) > 1:
            found.unused[_OVERRULED] += [path for path in files if path != nearest[0]]


class _SlidesByFolder:
    """Slides by name and place: in a folder (""), below it in a folder of some name, or anywhere below it (None)."""

    def __init__(self, slides: Iterable[Path]) -> None:
        self._slides: dict[_Key, list[Path]] = defaultdict(list)
        for slide in sorted(slides):
            for name in spell_file_name(slide.name):
                self._slides[slide.parent, "", name].append(slide)
                for folder in slide.parents:
                    self._slides[folder, f"/{fold_name(slide.parent.name)}", name].append(slide)
                    self._slides[folder, None, name].append(slide)
        self._holders = {folder for folder, _, _ in self._slides}

    def group(self, files: Iterable[Path]) -> Iterator[tuple[list[Path], list[Path]]]:
        """The slides that some files could mean, which may be none, and those files."""
        groups = defaultdict(list)
        for path in files:
            groups[self._look_up(path)].append(path)
        for (key, stem), alike in groups.items():
            candidates = self._slides[key] if key else []
            yield [slide for slide in candidates if slide.name.startswith(stem)] or candidates, alike

    def _look_up(self, path: Path) -> tuple[_Key | None, str]:
        # A file that lies among one patient's slides never means another patient's namesake.
        top = next((folder for folder in path.parents if folder in self._holders), path.parent)
        for stem in _spell_stem(path):
            for folder, where in (path.parent, ""), (top, f"/{fold_name(path.parent.name)}"), (top, None):
                key = folder, where, fold_name(stem)
                if key in self._slides:
                    return key, stem
        return None, ""


def _spell_stem(path: Path) -> list[str]:
    """The names of a slide that a file's name may stand for, the likeliest first."""
    suffix = ANNOTATION_SUFFIX.search(path.name)
    stem = path.name[: suffix.start()].strip() if suffix else path.stem
    return [stem, drop_series(stem) if drop_series(stem) != stem else _ADDED_WORD.sub("", stem)]


def _is_mask(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and bool(_MASK.search(path.stem) or _MASK.search(path.parent.name))


def _list_sibling_annotations(folders: list[Path], holders: set[Path]) -> Iterator[Path]:
    for parent in sorted({folder.parent for folder in folders}):
        for sibling in _walk(parent, 0, holders):
            if re.search(r"(^|[ ._-])annotations?$", sibling.name.lower()):
                yield from filter(sniff_format, _walk(sibling, 0, holders))


def _walk(folder: Path, depth: float, holders: set[Path], above: tuple[str, ...] = ()) -> Iterator[Path]:
    """The files and folders down to `depth` subfolders, following links. Our outputs count only if they hold slides."""
    real = os.path.realpath(folder)
    try:
        names = set() if real in above else {path.name for path in folder.iterdir()}
    except OSError:
        return
    ours = {*read_owners(folder)} if OWNERS_RECORD in names else set()
    if folder not in holders and ("Slidedat.ini" in names or (OWNERS_RECORD in names and not ours)):
        return  # the pieces of an MRXS slide, or results whose record is damaged
    if "labels.sqlite" in names:
        ours.add("qupath")  # the viewer's exports, in a project folder of any name
    for name in names:
        path = folder / name
        if path in holders or not (name.startswith(".") or name in ours or name in _NOT_SEARCHED):
            yield path
            if depth > 0 and os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises where it may not look
                yield from _walk(path, depth - 1, holders, (*above, real))

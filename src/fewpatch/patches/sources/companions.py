"""The files that lie beside scans and patches and are neither: previews, labels, masks and converted originals."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

from fewpatch.errors import InputError
from fewpatch.patches.sources.file_finder import DATA_SUFFIXES
from fewpatch.patches.sources.file_kinds import MAX_PLAIN_SIDE_PX
from fewpatch.slides.readers.formats import FOREIGN_FORMATS
from fewpatch.slides.readers.images import IMAGE_SUFFIXES, read_header, read_image

_MARKER = re.compile(
    r"(?<![a-z])(masks?|gt|ground.?truth|seg|segmentations?|labels?|anno|annotations?"
    r"|thumbs?|thumbnails?|previews?|macros?|overviews?)(?![a-z])"
)
_MASK = re.compile(r"(?<![a-z])masks?(?![a-z])")
_FILLERS = {"", "ome", "image", "img", *(suffix[1:] for suffix in DATA_SUFFIXES)}
_MIN_FLAT_SHARE = 0.7  # of a mask's pixels, equal to their neighbours


def find_companions(sources: dict[str, str], slides: Collection[str]) -> set[str]:
    """The ids to leave out. `sources` maps ids, which are relative paths, to files; `slides` are the ids of slides."""
    images = [name for name in sources if _get_suffix(name) in IMAGE_SUFFIXES]
    marked = {name for name in images if _MARKER.search(name.lower())}
    found = _find_named_after(marked, set(slides) - marked)
    found |= _find_outranked({name: sources[name] for name in sources.keys() - found}, slides)
    suspects = _find_named_after(marked, set(images) - marked) | _find_twins(images)
    return found | {name for name in suspects - found if _is_flat(sources[name])}


def _get_suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def _split_words(name: str) -> tuple[str, ...]:
    """The words that say whose file it is: for `A_1.ome.tif` and `a-1.svs.thumb.jpg` alike, a and 1."""
    file_name = _MARKER.sub("", name.rpartition("/")[2].lower())
    return tuple(word for word in re.split(r"[\W_]+", file_name) if word not in _FILLERS)


def _find_named_after(marked: set[str], originals: set[str]) -> set[str]:
    """The marked names that begin with an original's, that are a marker and no more, or that say "mask"."""
    if not marked or not originals:
        return set()
    stems = set(map(_split_words, originals))

    def is_named_after(words: tuple[str, ...]) -> bool:
        return not words or any(words[:count] in stems for count in range(1, len(words) + 1))

    return {name for name in marked if _MASK.search(name.lower()) or is_named_after(_split_words(name))}


def _find_outranked(sources: dict[str, str], slides: Collection[str]) -> set[str]:
    """Of files with one name in one folder, the scan is a readable slide, else an unreadable one, else a picture."""
    if not slides:
        return set()
    namesakes = defaultdict(list)
    for name in sources:
        namesakes[name.rpartition("/")[0], _split_words(name)].append(name)
    found: set[str] = set()
    for names in namesakes.values():
        if len(names) > 1:
            ranks = {name: _rank_slide(Path(sources[name])) if name in slides else 0 for name in names}
            found.update(name for name in names if ranks[name] < max(ranks.values()))
    return found


def _rank_slide(path: Path) -> int:
    if path.suffix.lower() in FOREIGN_FORMATS:
        return 2
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        return 3
    try:
        header = read_header(path)
    except InputError:  # its fault must be named
        return 3
    return 3 if header.tiled or max(header.width, header.height) > MAX_PLAIN_SIDE_PX else 1


def _find_twins(names: list[str]) -> set[str]:
    """Lossless images that have another's name, with another extension or one more word. JPEG flattens glass."""
    stems = Counter(name[: name.rfind(".")] for name in names)

    def is_twin(stem: str) -> bool:
        shorter = re.sub(r"[-_. ]+[A-Za-z]+$", "", stem)
        return stems[stem] > 1 or (shorter != stem and shorter in stems)

    return {name for name in names if is_twin(name[: name.rfind(".")]) and _get_suffix(name) not in (".jpg", ".jpeg")}


def _is_flat(source: str) -> bool:
    try:
        if read_header(Path(source)).tiled:
            return False  # a slide may be mostly glass
        pixels = read_image(Path(source))
    except InputError:
        return False  # whoever reads it as a patch will name it
    return bool((pixels[:, 1:] == pixels[:, :-1]).all(axis=2).mean() >= _MIN_FLAT_SHARE)

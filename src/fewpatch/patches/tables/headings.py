"""The headings by which people name a table's columns."""

import re
import unicodedata
from collections.abc import Sequence

_ID = "(id|identifier|uid|barcode|submitterid|n|no|nr|num|number|nummer|code|key|ref)+"
_PERSON = "(patient|patienten|paciente|paziente|participant|subject|donor|individual|animal)"
_FILE = "(file|filename|path|filepath)"

# Patterns for each column's heading, best first, after `fold_heading`. One patient may have several cases.
_SPELLINGS = {
    "path": (
        *("path", "filepath", "imagepath", "filename", "file", "image", "imagename"),
        f"(image|img|patch|tile){_FILE}",
        *("imageid", "patch", "tile", f"(slide|wsi){_FILE}", "id"),
    ),
    "label": ("label", "labels", "class", "classname", "classlabel", "category", "classification"),
    "slide": ("slide", "slideid", "slidename", "wsi"),
    "patient": (
        *("patient", "patientid", f"{_PERSON}s?({_ID})?", f"(pat|pt|subj|person){_ID}"),
        f"(mrn|pid|medicalrecord)({_ID})?|(hospital|nhs)(no|number)|{_PERSON}(mrn|pseudonym|name)",
        f".*{_PERSON}(study)?(id|identifier|barcode|no|number)|.+mrn",
        f"cases?({_ID})?|fall{_ID}|.+case(id|no|number)",
        f"accession({_ID})?",
    ),
    "mpp": ("mpp", "(um|μm|microns?)(per)?(px|pixel)"),
}
_LOOSE_SLIDE = f"(slide|wsi|wholeslide|wholeslideimage|scan)s?({_ID}|name|{_FILE})?"


def fold_heading(heading: str) -> str:
    """A heading without case, spaces, punctuation or a remark in brackets."""
    return re.sub(r"\([^()]*\)|\[[^\[\]]*\]|[\W_]", "", unicodedata.normalize("NFKC", heading).casefold())


def find_columns(cells: Sequence[str], columns: Sequence[str]) -> dict[str, int]:
    """The place in a header row of each of these columns that it names. No heading serves two."""
    headings = [fold_heading(cell[:100]) for cell in cells]
    places: dict[str, int] = {}
    for column in columns:
        spellings = _SPELLINGS.get(column, (fold_heading(column),))
        if column == "slide":  # in a table of slides, a file's name names a slide
            spellings += (_LOOSE_SLIDE,) if "path" in columns else (*_SPELLINGS["path"][:-1], _LOOSE_SLIDE, "id")
        for spelling in map(re.compile, spellings):
            free = [at for at, text in enumerate(headings) if at not in places.values() and spelling.fullmatch(text)]
            if free:
                places[column] = free[0]
                break
    return places


def mentions_patients(heading: str) -> bool:
    """Whether a heading that `find_columns` passed over speaks of patients."""
    return bool(re.search(_PERSON, fold_heading(heading)))

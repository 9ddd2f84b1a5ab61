"""Tables of slides and their patients: finding them beside the data, and matching their rows."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pandas as pd

from fewpatch.console import listed
from fewpatch.errors import InputError
from fewpatch.patches.identity import SlideIndex, fold_name, fold_number, spell_file_name
from fewpatch.patches.labels import unify_spelling
from fewpatch.patches.patients import STAND_IN, UNKNOWN_GROUP
from fewpatch.patches.problems import Problems
from fewpatch.patches.tables.reading import TABLE_SUFFIXES, UNREAD_TABLE_SUFFIXES, read_table
from fewpatch.storage.files import PathLike

_NAMES = {stem + suffix for stem in ("patients", "patient") for suffix in TABLE_SUFFIXES | UNREAD_TABLE_SUFFIXES}

Named = tuple[str, str]  # a slide's id and its file; either may be ""


def fill_patients(table: pd.DataFrame, data: Path | None, given: PathLike | None, problems: Problems) -> pd.DataFrame:
    """Fill in patients by slide, from the table `given`, or else from those that lie with DATA and with its slides.

    `table` needs `slide`, `patient`, `source`, and a `slide_key` that is not "" where the source is a slide.
    """
    if given:
        return _apply_table(table, Path(given), problems)
    for path, rows in _find_tables(table, data) if data else ():
        try:
            filled = _apply_table(table[rows], path, problems)
        except _Unusable as error:
            if _needs_patients(table[rows]):
                raise InputError(f"{error} If it is not about this data, move it away.") from None
            problems.add(str(error))
        else:
            table = table.assign(patient=table["patient"].mask(rows, filled["patient"]))
    return table


class _Unusable(InputError):
    """A table that gives no slide a patient."""


def _needs_patients(table: pd.DataFrame) -> bool:
    """Whether patients could change a split: some are unknown, and there is more than one slide or image."""
    return bool((table["patient"] == "").any()) and len(table.drop_duplicates(["slide", "source"])) > 1


def list_patient_tables(folder: Path) -> list[Path]:
    """The files in a folder that are named as a table of patients."""
    with suppress(OSError):
        return sorted(path for path in folder.iterdir() if path.name.casefold() in _NAMES)
    return []


def _find_tables(table: pd.DataFrame, data: Path) -> Iterator[tuple[Path, pd.Series]]:
    """Each patients table, and the rows that it may speak of: all for DATA's own, else the slides beside it."""
    home = (data if data.is_dir() else data.parent).absolute()
    slides = defaultdict(list)
    for source in table["source"][table["slide_key"] != ""].unique():
        slides[Path(source).parent].append(source)
    seen = {data.resolve()}
    for folder in (home, *slides):
        paths = [path for path in list_patient_tables(folder) if path.resolve() not in seen]
        if len(paths) > 1:
            names = listed(path.name for path in paths)
            raise InputError(f"{folder}: each of {names} could give the patients. Keep one, or give it as --patients.")
        for path in paths:
            seen.add(path.resolve())
            yield path, table["source"].isin(slides.get(folder, ())) | (folder == home)


def _apply_table(table: pd.DataFrame, path: Path, problems: Problems) -> pd.DataFrame:
    try:
        rows = read_table(path, ["slide", "patient"])
    except InputError as error:
        raise _Unusable(str(error)) from None
    # A patch image is known by its slide, if it has one.
    sources = table["source"].where((table["slide_key"] != "") | (table["slide"] == ""), "")
    pairs = list(zip(table["slide"].tolist(), sources.tolist(), strict=True))
    slides = list(dict.fromkeys(pairs))
    found = _match_patients(path, rows[(rows != "").all(axis=1)], slides)
    if not found:
        have = listed(sorted({slide or Path(source).name for slide, source in slides}), 3)
        raise _Unusable(f"{path}: it names none of the data's slides, which are {have}. Use the same ids in both.")
    theirs = pd.Series([found.get(pair, "") for pair in pairs], table.index, name="patient")
    both = table.assign(theirs=theirs)[(theirs != "") & (table["patient"] != "")].drop_duplicates(["patient", "theirs"])
    for row in both[~both["patient"].str.fullmatch(STAND_IN)].itertuples():
        if fold_patient(row.patient) != fold_patient(row.theirs):
            raise InputError(
                f"{path}: it gives {row.slide or Path(row.source).name} to {row.theirs!r}, but {problems.name} gives "
                f"it to {row.patient!r}. Correct one of them."
            )
    spelling = {own: own for own in table["patient"].unique()} | dict(zip(both["patient"], both["theirs"], strict=True))
    own = table["patient"].map(spelling | {UNKNOWN_GROUP: UNKNOWN_GROUP})  # 7 becomes 007 on its other slides too
    return table.assign(patient=unify_spelling(theirs.where(theirs != "", own), problems))


def fold_patient(patient: str) -> str:
    """A patient's id as two tables are compared by it."""
    return fold_number(fold_name(" ".join(patient.split())))


def _match_patients(path: Path, rows: pd.DataFrame, slides: list[Named]) -> dict[Named, str]:
    """The patient of each slide that the rows name. Where several rows name a slide, the closest wins."""
    index = SlideIndex([[slide] for slide, _ in slides], [source for _, source in slides], path.absolute().parent)
    claims = defaultdict(list)
    for (line, _, patient), match in zip(rows.itertuples(), index.find_all(rows["slide"].tolist()), strict=True):
        for slide in match.slides:
            claims[slide].append((match.closeness, line, patient))
    found, taken = {}, defaultdict(list)
    for slide, candidates in claims.items():
        closest = [(line, patient) for closeness, line, patient in candidates if closeness == max(candidates)[0]]
        if len({fold_name(patient) for _, patient in closest}) > 1:
            raise InputError(
                f"{path}, line {closest[-1][0]}: {slides[slide][1] or slides[slide][0]} could be the slide of "
                f"{listed(sorted({patient for _, patient in closest}))}. Give it one row of its own, with its folder."
            )
        found[slides[slide]] = closest[0][1]
        taken[closest[0][0]].append(slides[slide])
    for line, meant in taken.items():
        _check_one_slide(path, line, rows["slide"][line], meant)
    return found


def _check_one_slide(path: Path, line: int, name: str, meant: list[Named]) -> None:
    """Several files may share a slide's id, but a name that fits namesakes, or both 07 and 007, means only one."""
    places = {(Path(source).parent, spell_file_name(Path(source).name)[-1]) for _, source in meant if source}
    ids = {fold_name(slide) for slide, _ in meant}
    by_id = len(ids) == 1 and ids != {""} and len({stem for _, stem in places}) == len(places)
    if not by_id and len(places) != 1:
        names = listed(sorted({source or slide for slide, source in meant}))
        raise InputError(f"{path}, line {line}: {name!r} could be {names}. Give each a row, with its folder.")

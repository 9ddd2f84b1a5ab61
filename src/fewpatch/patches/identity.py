"""Repairs to a table's labels and groups, each of which would otherwise bend a score without a word."""

import unicodedata
from pathlib import Path, PureWindowsPath

import pandas as pd

from fewpatch.console import counted, listed
from fewpatch.errors import InputError
from fewpatch.patches.problems import Problems
from fewpatch.patches.tables import read_table
from fewpatch.slides.readers.formats import is_slide
from fewpatch.storage.files import PathLike

UNKNOWN_GROUP = "(unknown)"


def fold_name(name: str) -> str:
    """A name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).casefold()


def unify_spelling(cells: pd.Series, problems: Problems) -> pd.Series:
    """Give values that differ only in case, spaces or Unicode form their commonest spelling."""
    cells = cells.map({cell: " ".join(unicodedata.normalize("NFC", cell).split()) for cell in cells.unique()})
    spellings: dict[str, list[str]] = {}
    for cell in cells.value_counts().sort_index().sort_values(ascending=False, kind="stable").index:
        spellings.setdefault(cell.casefold(), []).append(cell)
    merged = [f"{' and '.join(map(repr, same[1:]))} as {same[0]!r}" for same in spellings.values() if len(same) > 1]
    if merged:
        problems.warn(f"some {cells.name}s differ only in case, so read {listed(merged)}.")
    return cells.map({cell: same[0] for same in spellings.values() for cell in same}).astype(str)


def drop_contradictions(table: pd.DataFrame, problems: Problems) -> pd.DataFrame:
    """Leave out every copy of pixels that bear more than one label."""
    copies = table[(table["label"] != "") & table["key"].duplicated(keep=False)]
    torn = copies[copies.groupby("key")["label"].transform("nunique") > 1]
    if torn.empty:
        return table
    names = [f"{row.id} ({row.label})" for row in torn.sort_values("key", kind="stable").itertuples()]
    problems.warn(
        f"left out {counted(len(torn), 'patch')} with the same pixels under different labels: {listed(names, 20)}. "
        "Keep one label for each."
    )
    problems.failed += len(torn) if problems.skip_bad else 0
    return table.drop(torn.index)


def patients_sheet(data: Path | None, given: PathLike | None) -> Path | None:
    """The sheet given, else the patients.csv in a folder or beside a slide, if there is one."""
    if given:
        return Path(given)
    if data is None:
        return None
    sheet = (data.parent if is_slide(data) and data.is_file() else data) / "patients.csv"
    return sheet if sheet.is_file() else None


def read_patients(sheet: Path) -> dict[str, str]:
    """Each slide's patient, from a sheet with those two columns."""
    table = read_table(sheet, ["slide", "patient"])
    table = table[(table != "").all(axis=1)].drop_duplicates()
    if len(twice := table[table["slide"].duplicated()]):
        raise InputError(
            f"{sheet}, line {twice.index[0]}: slide {twice['slide'].iloc[0]!r} is given a second patient. Keep one."
        )
    return dict(zip(table["slide"], table["patient"], strict=True))


def with_patients(
    table: pd.DataFrame, patients: dict[str, str], sheet: Path, problems: Problems, *, required: bool
) -> pd.DataFrame:
    """Fill in patients by slide. The sheet may name a slide by its id, its file name or its path, in any case."""
    whole: dict[tuple[str, ...], set[str]] = {}
    endings: dict[tuple[str, ...], set[str]] = {}
    for name, patient in patients.items():
        for index, ending in enumerate(_endings(name)):
            (endings if index else whole).setdefault(ending, set()).add(patient)
    known = endings | whole

    def patient_of(slide: str, source: str) -> str:
        meant = next((known[name] for name in (*_endings(slide)[:1], *_endings(source)) if name in known), {""})
        if len(set(map(fold_name, meant))) > 1:
            raise InputError(
                f"{sheet}: {source or slide} could be the slide of {listed(sorted(meant))}. Give it a row of its own, "
                "with its folder."
            )
        return min(meant)

    pairs = list(zip(table["slide"], table["source"].where(table["slide_key"] != "", ""), strict=True))
    found = {pair: patient_of(*pair) for pair in dict.fromkeys(pairs)}
    if not any(found.values()):
        have = listed(sorted(set(table["slide"]) - {""}), 3) or "unknown"
        message = f"{sheet}: it names none of the data's slides, which are {have}. Use the same ids in both."
        if required:
            raise InputError(message)
        problems.adopt([message])
    filled = table["patient"].where(table["patient"] != "", [found[pair] for pair in pairs])
    return table.assign(patient=unify_spelling(filled, problems))


def _endings(path: str) -> list[tuple[str, ...]]:
    """A path's parts, then those without its first folder, and so on down to its name."""
    parts = PureWindowsPath(fold_name(path)).parts
    return [parts[start:] for start in range(len(parts))]


def complete_groups(table: pd.DataFrame, problems: Problems) -> pd.DataFrame:
    """Where only some patches have a slide or patient, group the rest too, so that splits still respect the ids."""
    slide, patient = table["slide"], table["patient"]
    if (patient == "").any() and (patient != "").any():
        pairs = table.loc[(slide != "") & (patient != ""), ["slide", "patient"]].drop_duplicates()
        sole = pairs.drop_duplicates("slide", keep=False).set_index("slide")["patient"].to_dict()
        patient = patient.where(patient != "", slide.map(lambda name: sole.get(name, "")))
        if (lacking := patient == "").any():
            problems.warn(
                f"no patient is given for {counted(lacking.sum(), 'patch')}, such as {table['id'][lacking].iloc[0]}. "
                "Splits count each of their slides as a patient, and all with no slide as one more. Fill in the rest."
            )
            patient = patient.where(~lacking, ("(slide " + slide + ")").where(slide != "", UNKNOWN_GROUP))
    if (lacking := slide == "").any() and not lacking.all():
        problems.warn(
            f"no slide is given for {counted(lacking.sum(), 'patch')}, such as {table['id'][lacking].iloc[0]}. "
            "Splits keep them together, as one slide. Fill in the rest."
        )
        slide = slide.where(~lacking, UNKNOWN_GROUP)
    return table.assign(slide=slide, patient=patient)

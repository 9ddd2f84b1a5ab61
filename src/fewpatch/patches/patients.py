"""The slides and patients of a table's rows, by which splits keep related patches together."""

from collections import defaultdict
from pathlib import Path

import pandas as pd

from fewpatch.console import counted, listed
from fewpatch.errors import InputError
from fewpatch.patches.identity import SlideIndex, fold_name, name_slides
from fewpatch.patches.labels import unify_spelling
from fewpatch.patches.problems import Problems
from fewpatch.patches.tables import read_table
from fewpatch.slides.readers.formats import is_slide
from fewpatch.storage.files import PathLike

UNKNOWN_GROUP = "(unknown)"


def fill_slides(table: pd.DataFrame) -> pd.DataFrame:
    """Give each slide file that has no id its name. Namesakes get different names, and copies of one file the same."""
    files = table[table["slide_key"] != ""].sort_values("slide", ascending=False, kind="stable")
    files = files.drop_duplicates("slide_key")
    names = files["slide"].mask(files["slide"] == "", name_slides([Path(source) for source in files["source"]]))
    by_content = table["slide_key"].map(dict(zip(files["slide_key"], names, strict=True)) | {"": ""})
    return table.assign(slide=table["slide"].mask(table["slide"] == "", by_content))


def fill_patients(table: pd.DataFrame, data: Path | None, given: PathLike | None, problems: Problems) -> pd.DataFrame:
    """Fill in patients by slide, from the table `given`, or else the patients.csv in DATA's folder or beside its slide.

    `table` needs `slide`, `patient`, `source`, and a `slide_key` that is not "" where the source is a slide.
    """
    path = Path(given) if given else _find_patient_table(data)
    if path is None:
        return table
    pairs = list(zip(table["slide"], table["source"].where(table["slide_key"] != "", ""), strict=True))
    slides = list(dict.fromkeys(pairs))
    found = _match_patients(path, slides)
    if not found:
        have = listed(sorted({slide or Path(source).name for slide, source in slides} - {""}), 3) or "unknown"
        message = f"{path}: it names none of the data's slides, which are {have}. Use the same ids in both."
        if given:
            raise InputError(message)
        problems.add(message)
    filled = table["patient"].where(table["patient"] != "", [found.get(pair, "") for pair in pairs])
    return table.assign(patient=unify_spelling(filled, problems))


def _find_patient_table(data: Path | None) -> Path | None:
    if data is None:
        return None
    path = (data.parent if is_slide(data) and data.is_file() else data) / "patients.csv"
    return path if path.is_file() else None


def _match_patients(path: Path, slides: list[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """The patient of each (id, file) that the table names. Where several rows name a slide, the closest wins."""
    rows = read_table(path, ["slide", "patient"])
    index = SlideIndex([[slide] for slide, _ in slides], [source for _, source in slides])
    claims = defaultdict(list)
    for line, name, patient in rows[(rows != "").all(axis=1)].itertuples():
        match = index.find(name)
        for slide in match.slides:
            claims[slide].append((match.closeness, line, patient))
    found = {}
    for slide, candidates in claims.items():
        closest = [(line, patient) for closeness, line, patient in candidates if closeness == max(candidates)[0]]
        if len({fold_name(patient) for _, patient in closest}) > 1:
            raise InputError(
                f"{path}, line {closest[-1][0]}: {slides[slide][1] or slides[slide][0]} could be the slide of "
                f"{listed(sorted({patient for _, patient in closest}))}. Give it one row of its own, with its folder."
            )
        found[slides[slide]] = closest[0][1]
    return found


def complete_groups(table: pd.DataFrame, problems: Problems) -> pd.DataFrame:
    """Where only some patches have a slide or patient, group the rest too, so that splits still respect the ids."""
    slide, patient = table["slide"], table["patient"]
    if (patient == "").any() and (patient != "").any():
        pairs = table.loc[(slide != "") & (patient != ""), ["slide", "patient"]].drop_duplicates()
        sole = pairs.drop_duplicates("slide", keep=False).set_index("slide")["patient"].to_dict()
        patient = patient.where(patient != "", slide.map(lambda name: sole.get(name, "")))
        lacking = patient == ""
        if lacking.any():
            problems.warn(
                f"no patient is given for {counted(lacking.sum(), 'patch')}, such as {table['id'][lacking].iloc[0]}. "
                "Splits count each of their slides as a patient, and all with no slide as one more. Fill in the rest."
            )
            patient = patient.where(~lacking, ("(slide " + slide + ")").where(slide != "", UNKNOWN_GROUP))
    lacking = slide == ""
    if lacking.any() and not lacking.all():
        problems.warn(
            f"no slide is given for {counted(lacking.sum(), 'patch')}, such as {table['id'][lacking].iloc[0]}. "
            "Splits keep them together, as one slide. Fill in the rest."
        )
        slide = slide.where(~lacking, UNKNOWN_GROUP)
    return table.assign(slide=slide, patient=patient)

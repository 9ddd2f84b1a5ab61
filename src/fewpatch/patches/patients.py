"""The slides and patients of a table's rows, by which splits keep related patches together."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fewpatch.console import counted, listed
from fewpatch.errors import InputError
from fewpatch.patches.identity import fold_name, fold_number, name_slides, spell_file_name
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.problems import Problems

UNKNOWN_GROUP = "(unknown)"
STAND_IN = r"\(unknown\)|\(slide .*\)"  # what `complete_groups` puts for a patient who is not known


def fill_slides(table: pd.DataFrame) -> pd.DataFrame:
    """Give each slide file that has no id its name. Namesakes get different names, and copies of one file the same.

    An id that only repeats a file's name counts as none if a namesake has it too, or if the file has another id.
    """
    is_cut = table["slide_key"] != ""
    ids = table[is_cut].drop_duplicates(["slide", "slide_key"])
    pairs = zip(ids["slide"], ids["source"], strict=True)
    own = ids.loc[[fold_name(slide) in spell_file_name(Path(source).name) for slide, source in pairs]]
    keys = ids["slide_key"][ids["slide"] != ""]
    idle = own[own["slide"].duplicated(keep=False) | own["slide_key"].isin(keys[keys.duplicated()])]
    slides = table["slide"].mask(table["slide"].isin(idle["slide"]) & table["slide_key"].isin(idle["slide_key"]), "")
    files = table.assign(slide=slides)[is_cut].sort_values("slide", ascending=False, kind="stable")
    files = files.drop_duplicates("slide_key")
    names = files["slide"].mask(files["slide"] == "", name_slides([Path(source) for source in files["source"]]))
    by_content = table["slide_key"].map(dict(zip(files["slide_key"], names, strict=True)) | {"": ""})
    return table.assign(slide=slides.mask(slides == "", by_content))


def restore_zeros(parts: Sequence[PatchSet]) -> list[PatchSet]:
    """Give the id 7 of one set the spelling 007 of another, unless a set has both: a spreadsheet drops such zeros."""
    tables = [part.table for part in parts]
    for column in ("slide", "patient") if len(parts) > 1 else ():
        ids = pd.concat([table[[column]].drop_duplicates().assign(part=at) for at, table in enumerate(tables)])
        ids["number"] = ids[column].map(fold_number)
        distinct = ids["number"][ids.duplicated(["part", "number"])]
        ids = ids[~ids["number"].isin(distinct)]
        fullest = ids.groupby("number")[column].transform(lambda alike: max(alike, key=len))
        spelling = dict(zip(ids[column], fullest, strict=True))
        tables = [table.assign(**{column: table[column].map(spelling).fillna(table[column])}) for table in tables]
    return [replace(part, table=table) for part, table in zip(parts, tables, strict=True)]


def complete_groups(table: pd.DataFrame, problems: Problems) -> pd.DataFrame:
    """Where only some patches have a slide or patient, group the rest too, so that splits still respect the ids."""
    slide, patient = table["slide"], table["patient"]
    if (patient == "").any() and (patient != "").any():
        pairs = table.loc[(slide != "") & (patient != ""), ["slide", "patient"]].drop_duplicates()
        unsure = table[(patient == "") & slide.isin(pairs["slide"][pairs["slide"].duplicated()])]
        if len(unsure):
            row = unsure.iloc[0]
            raise InputError(
                f"{problems.name}: {row['id']} has no patient, and its slide {row['slide']!r} is listed under "
                f"{listed(pairs['patient'][pairs['slide'] == row['slide']])}. Fill in its patient."
            )
        patient = patient.where(patient != "", slide.map(pairs.groupby("slide")["patient"].first()).fillna(""))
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

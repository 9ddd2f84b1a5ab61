"""A label table as rows of `list_files`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fewpatch.console import counted, listed
from fewpatch.errors import InputError
from fewpatch.patches.problems import Problems
from fewpatch.patches.sources.feature_folder import FeatureFolder
from fewpatch.patches.sources.file_finder import FileFinder, absolute_path
from fewpatch.patches.sources.file_kinds import could_be_patch, find_slides_among
from fewpatch.patches.tables.headings import fold_heading, mentions_patients
from fewpatch.patches.tables.patients import fold_patient, list_patient_tables
from fewpatch.patches.tables.positions import POSITION_REMEDY, find_placed, find_position_headings, read_positions
from fewpatch.patches.tables.qupath import SHAPE_HEADINGS, drop_unlabelled_objects
from fewpatch.patches.tables.reading import Cells, read_cells, read_table
from fewpatch.patches.tables.values import is_missing, read_names
from fewpatch.slides.feature_files import FEATURES_SUFFIX
from fewpatch.slides.readers.formats import is_slide
from fewpatch.slides.readers.pyramid import MAX_MPP, MIN_MPP

_COLUMNS = ("path", "label", "slide", "patient", "mpp", "at_mpp", "as_slide")
_PROBED_ROWS = 50


def list_label_table(
    table_path: Path, problems: Problems, features: FeatureFolder | None, frame: pd.DataFrame | None
) -> pd.DataFrame:
    """A row for each line whose file is found, indexed from 0.

    Rows with a position also have `width`, `height` and `frame`, as `read_positions` gives them. A slide that is not
    found may have a file among the `features`, which then stands for it. A data `frame` is read in place of the file.
    """
    cells = read_cells(table_path, [], _COLUMNS, _choose_headings, frame)
    of_patients = cells.headings.keys() == {"patient", "label"} and cells.chosen.columns.empty
    if of_patients:
        cells = _list_patients_slides(table_path, cells, problems)
    if not {"path", "slide"} & cells.headings.keys():
        raise InputError(f"{table_path}: no column names the files. Add one headed path.")
    if cells.named.empty:
        raise InputError(f"{table_path}: no rows under the header. Add one for each image or slide.")
    finder = FileFinder(Path(absolute_path(table_path)))
    table, unread = _read_values(table_path, cells, problems), cells.others
    if _slides_name_files(cells, finder):
        table = table.assign(path=cells.named["slide"], slide="")
        unread = [cells.headings["path"], *unread] if "path" in cells.headings else unread
    table = _find_files(table, finder, features, problems)
    table = table.assign(mpp=_spread_mpp(table_path, table), is_slide=_find_slides(table, cells.chosen))
    table = table.drop(columns="as_slide")
    on_slides = table.index[table["is_slide"]]
    table = table.join(read_positions(table_path, cells.chosen.loc[on_slides]))
    table = table.assign(
        x=table["x"].fillna(-1), y=table["y"].fillna(-1), extent=-1, is_point=table["is_point"].eq(True)
    )
    table = drop_unlabelled_objects(table_path, table, cells.chosen, problems)
    _check_whole_slides(table_path, table[table["is_slide"]], unread)
    return table.assign(of_patient=of_patients).reset_index(drop=True)


def _list_patients_slides(table_path: Path, cells: Cells, problems: Problems) -> Cells:
    """A table of patients' labels as one of their slides, which the patients table beside it names."""
    paths = [path for path in list_patient_tables(table_path.parent) if path.resolve() != table_path.resolve()]
    if not paths:
        raise InputError(
            f"{table_path}: no column names the files. Add one headed path, or put a patients.csv of slide and "
            "patient beside it."
        )
    slides = read_table(paths[0], ["slide", "patient"])
    slides = slides[(slides != "").all(axis=1)]
    by_patient = slides["slide"].groupby(slides["patient"].map(fold_patient)).agg(list)
    named = cells.named.assign(slide=cells.named["patient"].map(fold_patient).map(by_patient))
    lacking = named["patient"][named["slide"].isna()]
    if len(lacking):
        problems.warn(
            f"left out {counted(len(lacking), 'patient')} with no slide in {paths[0].name}: {listed(lacking)}."
        )
    named = named.dropna(subset="slide").explode("slide", ignore_index=True).astype(str)
    return Cells(named, cells.headings | {"slide": "slide"}, [], pd.DataFrame(index=named.index))


def _choose_headings(others: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*find_position_headings(others), *(name for name in others if name in SHAPE_HEADINGS)]))


def _read_values(table_path: Path, cells: Cells, problems: Problems) -> pd.DataFrame:
    table = cells.named.assign(**{name: read_names(cells.named[name]) for name in ("label", "slide", "patient")})
    if "label" not in cells.headings:
        problems.warn("no column is headed label or class, so nothing is labelled.")
    words = cells.named["label"][table["label"] == ""]
    words = words[words != ""]
    if len(words):
        shown = listed(map(repr, words.unique()))
        problems.warn(f"took {counted(len(words), 'row')} of {shown} as unlabelled. If that is a class, rename it.")
    passed_over = [] if "patient" in cells.headings else list(filter(mentions_patients, cells.others))
    if passed_over:
        problems.warn(f"took no patient ids from {listed(map(repr, passed_over))}. If they are there, head it patient.")
    return table.assign(**{name: _read_mpp(table_path, table[name]) for name in ("mpp", "at_mpp")})


def _read_mpp(table_path: Path, cells: pd.Series) -> pd.Series:
    """A column of µm/px, NaN where missing. No resolution has thousands, so a comma is a decimal one."""
    given = [cell for cell in cells.unique() if not is_missing(cell) and cell not in ("None", "-1")]
    numbers = pd.to_numeric(pd.Series([cell.replace(",", ".") for cell in given], given), errors="coerce")
    bad = cells[cells.isin(numbers.index[~numbers.between(MIN_MPP, MAX_MPP)])]
    if len(bad):
        raise InputError(
            f"{table_path}, line {bad.index[0]}: {cells.name} is {bad.iloc[0]!r}. Give µm per pixel, such as 0.5."
        )
    return cells.map(numbers).astype(float)


def _slides_name_files(cells: Cells, finder: FileFinder) -> bool:
    """Whether `slide` names the files. Beside it, a column such as `id` may only number the rows."""
    if "path" not in cells.headings:
        return True
    heading, first = fold_heading(cells.headings["path"]), cells.named.head(_PROBED_ROWS)
    is_placed = find_placed(cells.chosen.head(_PROBED_ROWS)).any()
    if "slide" not in cells.headings or not (heading == "id" or (is_placed and heading in ("patch", "tile"))):
        return False
    by_id, by_slide = ([*filter(None, finder.find_all(first[name].unique()).values())] for name in ("path", "slide"))
    return any(is_slide(Path(file)) for file in by_slide) and all(is_slide(Path(file)) for file in by_id)


def _find_files(
    table: pd.DataFrame, finder: FileFinder, features: FeatureFolder | None, problems: Problems
) -> pd.DataFrame:
    """The rows whose files exist, with `id` and `source` in place of `path`."""
    names = table["path"].map({name: name.replace("\\", "/") for name in table["path"].unique()})
    sources = finder.find_all(names.unique())
    if features:
        sources = {name: source or features.find(name) for name, source in sources.items()}
    table = table.drop(columns="path").assign(id=names, source=names.map(sources))
    if finder.moved:
        problems.warn(
            f"{counted(len(finder.moved), 'absolute path')} led nowhere, so files of the same name below the table "
            f"were used, such as {next(iter(finder.moved))}."
        )
    found = table["source"] != ""
    lost = [f"{name or 'an empty path'} (line {line})" for line, name in names[~found].items()]
    nor_features = f", and {features.path} has no file of that name" if features else ""
    problems.reject(
        [f"{name}: no such file." for name in lost],
        f"no file was found for {counted(len(lost), 'row')}: {listed(lost, 3)}. "
        f"Relative paths start at {finder.home}{nor_features}. Correct or remove those rows.",
    )
    return table[found]


def _spread_mpp(table_path: Path, table: pd.DataFrame) -> pd.Series:
    """A file has one resolution, whichever of its rows gives it."""
    given = table.dropna(subset="mpp").drop_duplicates(["source", "mpp"])
    again = given["id"][given["source"].duplicated()]
    if len(again):
        raise InputError(f"{table_path}, line {again.index[0]}: {again.iloc[0]} already has another mpp. Keep one.")
    return table["source"].map(given.set_index("source")["mpp"]).astype(float)


def _find_slides(table: pd.DataFrame, positions: pd.DataFrame) -> pd.Series:
    """Which rows name slides. Large images among patches are patches, unless a row points into one."""
    sources = table["source"].unique().tolist()
    slides = find_slides_among(sources) | {source for source in sources if source.endswith(FEATURES_SUFFIX)}
    if 0 < len(slides) < len(sources):
        pointed_into = set(table["source"][find_placed(positions.loc[table.index])])
        slides = {source for source in slides if source in pointed_into or not could_be_patch(source)}
    marked = read_names(table["as_slide"]).str.casefold().isin(["1", "true", "yes"])
    return table["source"].isin(slides.union(table["source"][marked]))


def _check_whole_slides(table_path: Path, rows: pd.DataFrame, unread: list[str]) -> None:
    """A label with no position covers its whole slide, so stop wherever one patch may have been meant."""
    whole = rows[(rows["x"] < 0) & (rows["label"] != "")]
    if len(whole) and np.any(rows["x"] >= 0):
        raise InputError(
            f"{table_path}, line {whole.index[0]}: this label has no position, though other rows have one. Fill it in. "
            "To label a whole slide, list it in a table of its own, and give both tables."
        )
    again = whole["id"][whole["source"].duplicated()]
    if len(again) and unread:
        raise InputError(
            f"{table_path}, line {again.index[0]}: {again.iloc[0]} is labelled again, and no position was found in "
            f"{listed(map(repr, unread))}. {POSITION_REMEDY} To label a whole slide, give it one row."
        )

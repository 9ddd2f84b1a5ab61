"""Which files DATA names, with their labels, and which of them are slides. Only suspected masks are decoded."""

import os
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from fewpatch.console import counted, listed
from fewpatch.errors import InputError
from fewpatch.patches.problems import Problems
from fewpatch.patches.sources.annotation_files import match_annotations
from fewpatch.patches.sources.companions import find_companions
from fewpatch.patches.sources.feature_folder import FeatureFolder
from fewpatch.patches.sources.file_finder import DATA_SUFFIXES, absolute_path
from fewpatch.patches.sources.file_kinds import BLANK_ROW, could_be_patch, find_slides_among
from fewpatch.patches.sources.label_table import list_label_table
from fewpatch.patches.tables.reading import TABLE_SUFFIXES, UNREAD_TABLE_SUFFIXES
from fewpatch.slides.feature_files import FEATURES_SUFFIX
from fewpatch.slides.readers.formats import FOREIGN_FORMATS, explain_foreign, is_slide, merge_dicom_series
from fewpatch.slides.readers.images import TIFF_SUFFIXES, read_header
from fewpatch.storage.files import PathLike, repair_name
from fewpatch.storage.outputs import OWNERS_RECORD, read_owners

_MIN_CORE_SIDE_PX = 1024
SPLIT_NAMES = frozenset({"train", "training", "val", "valid", "validation", "test", "testing"})
_LITTER = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})


def list_files(
    data: Path, problems: Problems, features: PathLike | None = None, frame: pd.DataFrame | None = None
) -> pd.DataFrame:
    """One row for each file of a folder or row of a label table, or of a data `frame` that stands for one.

    The columns are `id`, `source`, `label`, `slide`, `patient`, `x` and `y` (-1 unless given; `place_rows` puts them
    in level-0 pixels), `is_point` (a centre with no size), `mpp` (NaN unless given), `is_slide`, and `features`:
    the slide's file in the folder `features`, or "". That is the `source` too if the slide itself is not at hand.
    """
    folder = FeatureFolder(features) if features else None
    if frame is not None or (data.is_file() and data.suffix.lower() in TABLE_SUFFIXES | UNREAD_TABLE_SUFFIXES):
        files = list_label_table(data, problems, folder, frame)
    elif folder and _means_features(data, folder):
        files = _list_whole(_choose_features(data, folder))
    else:
        files = _list_path(data, problems)
    return folder.attach(files, problems) if folder else files.assign(features="")


def _means_features(data: Path, folder: FeatureFolder) -> bool:
    """Whether DATA has no slides: it is a feature file, or a folder of those or of annotations."""
    if not data.is_dir():
        return data.is_file() and data.suffix == FEATURES_SUFFIX
    sources = [source for _, source in _walk(absolute_path(data))]
    return not sources or (data.samefile(folder.path) and not find_slides_among(sources))  # STAMP adds previews


def _choose_features(data: Path, folder: FeatureFolder) -> list[Path]:
    """The feature files in DATA, or else those that its annotations are for."""
    data = Path(absolute_path(data))
    if data.is_file():
        return [data]
    inside = [path for path in folder.files if path.parent.resolve().is_relative_to(data.resolve())]
    annotations = match_annotations(data, folder.files)
    chosen = inside or sorted({*annotations.matched, *annotations.ambiguous})
    if not chosen:
        raise InputError(f"{data}: it holds no slides, and no annotations of those in {folder.path}. Check the path.")
    return chosen


def _list_path(data: Path, problems: Problems) -> pd.DataFrame:
    if data.is_dir() and data.suffix.lower() not in FOREIGN_FORMATS:
        return _list_folder(data, problems)
    if not data.exists():
        raise InputError(f"{data}: no such file or folder. Check the path.")
    if data.suffix.lower() not in DATA_SUFFIXES and not is_slide(data):
        raise InputError(
            f"{data}: this is not an image, a slide, a label table or a PCam file. "
            "Give one of those, or a folder; unpack an archive first."
        )
    return _list_whole([Path(absolute_path(data))]).assign(is_slide=is_slide(data) or _has_outlines(data))


def _list_whole(paths: list[Path]) -> pd.DataFrame:
    ids = [repair_name(path.name) for path in paths]
    return pd.DataFrame({"id": ids, "source": list(map(str, paths)), **BLANK_ROW, "is_slide": True})


def _walk(folder: str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """The relative and absolute path of each image or slide below `folder`, in order, following links."""
    real = os.path.realpath(folder)
    if real in above:
        return
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"{folder}: cannot list this folder ({error.strerror}). Check its permissions.") from None
    names = {entry.name for entry in entries}
    owners = read_owners(Path(folder))
    if above and ("Slidedat.ini" in names or (OWNERS_RECORD in names and not owners)):
        return  # the pieces of an MRXS slide, or results whose record is damaged
    # Our results are not data. At the top, though, the user may be pointing at what `fetch` or `demo` made.
    unwanted = _LITTER | {name for name, command in owners.items() if above or command == "suggest"}
    for entry in entries:
        name, suffix = prefix + repair_name(entry.name), entry.name[entry.name.rfind(".") :].lower()
        is_deep_zoom = entry.name.endswith("_files") and f"{entry.name.removesuffix('_files')}.dzi" in names
        if entry.name.startswith(".") or entry.name in unwanted or is_deep_zoom:
            continue
        if entry.is_dir() and suffix not in FOREIGN_FORMATS:
            yield from _walk(entry.path, f"{name}/", (*above, real))
        elif suffix in DATA_SUFFIXES:
            yield name, entry.path


def _list_folder(folder: Path, problems: Problems) -> pd.DataFrame:
    table = pd.DataFrame(_walk(absolute_path(folder)), columns=["id", "source"], dtype=str).assign(**BLANK_ROW)
    table["is_slide"] = table["source"].isin(find_slides_among(table["source"].tolist()))
    companions = find_companions(table.set_index("id")["source"].to_dict(), set(table["id"][table["is_slide"]]))
    if companions:
        problems.warn(
            f"left out {counted(len(companions), 'file')} as masks, previews or originals of converted slides: "
            f"{listed(sorted(companions))}. To use one, list it in a label table."
        )
        table = table[~table["id"].isin(companions)].reset_index(drop=True)
    if table.empty:
        remedy = (
            "If these are features, give --features" if any(folder.glob(f"*{FEATURES_SUFFIX}")) else "Check the path"
        )
        raise InputError(f"{folder}: no images or slides in this folder or below it. {remedy}.")
    slides = _choose_slides(table) or _find_annotated_pictures(folder, table)
    if slides:
        others = table["id"][~table["source"].isin(slides)]
        if len(others):
            problems.warn(
                f"this folder holds slides, so {counted(len(others), 'small image')} in it went unused: "
                f"{listed(others)}. Keep patches in a folder of their own."
            )
        return _list_whole(merge_dicom_series(map(Path, slides)))
    foreign = list(filter(_is_foreign, table["source"][table["is_slide"]]))
    problems.reject_unreadable([explain_foreign(Path(source)) for source in foreign])
    return _label_by_folder(folder, table[~table["source"].isin(foreign)].reset_index(drop=True), problems)


def _is_foreign(source: str) -> bool:
    return Path(source).suffix.lower() in FOREIGN_FORMATS


def _choose_slides(table: pd.DataFrame) -> set[str]:
    """The sources to read as slides, or none for a folder of patches: those may hold large images too."""
    slides = set(table["source"][table["is_slide"]])
    if not slides:
        return slides
    # Damaged files count as slides that failed, and an exported core as a slide even if it is a little smaller.
    failing_or_large = {source for source in table["source"][~table["is_slide"]] if _may_be_slide(source)}
    is_all = len(slides | failing_or_large) == len(table)
    has_loose = not table["id"].str.contains("/", regex=False).all()
    certain = {source for source in slides if not could_be_patch(source)}
    if (is_all and (has_loose or certain)) or not all(map(_is_foreign, certain)):
        return slides | failing_or_large
    return set()


def _has_outlines(picture: Path) -> bool:
    return any(picture.with_suffix(suffix).is_file() for suffix in (".geojson", ".xml"))


def _find_annotated_pictures(folder: Path, table: pd.DataFrame) -> set[str]:
    """All the pictures of a flat folder, if annotations are drawn on any: they are regions of slides, not patches."""
    is_flat = not table["id"].str.contains("/", regex=False).any()
    if not is_flat or not any(path.suffix.lower() in (".geojson", ".xml") for path in folder.rglob("*")):
        return set()
    return set(table["source"]) if match_annotations(folder, list(map(Path, table["source"]))).matched else set()


def _may_be_slide(source: str) -> bool:
    try:
        header = read_header(Path(source))
    except InputError:
        return Path(source).suffix.lower() in TIFF_SUFFIXES
    return min(header.width, header.height) > _MIN_CORE_SIDE_PX


def _label_by_folder(folder: Path, table: pd.DataFrame, problems: Problems) -> pd.DataFrame:
    loose = ~table["id"].str.contains("/", regex=False)
    table = table.assign(is_slide=False, label=table["id"].str.partition("/")[0].where(~loose, ""))
    if not loose.all():
        if loose.any():
            names = table["id"][loose]
            problems.warn(f"{counted(len(names), 'image')} outside the class folders got no label: {listed(names)}.")
        folders = {repair_name(path.name) for path in folder.glob("[!.]*/") if not (path / OWNERS_RECORD).exists()}
        empty = sorted(folders - _LITTER - set(table["label"]))
        if empty:
            problems.warn(f"no images in {listed(empty)}, so there is no such class.")
        splits = sorted(label for label in table["label"].unique() if label.lower() in SPLIT_NAMES)
        if splits:
            problems.warn(
                f"{listed(splits)} became class names. If they are splits, give one, such as {folder / splits[-1]}."
            )
    return table

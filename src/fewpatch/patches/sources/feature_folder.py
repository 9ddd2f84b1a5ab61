"""FeatureFolder: the folder that `--features` names, and which of its files is which slide's."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import pandas as pd

from fewpatch.console import counted, listed
from fewpatch.errors import InputError
from fewpatch.patches.identity import fold_name, spell_file_name
from fewpatch.patches.problems import Problems
from fewpatch.patches.sources.file_finder import absolute_path
from fewpatch.slides.feature_files import FEATURES_SUFFIX
from fewpatch.storage.files import PathLike


class FeatureFolder:
    """Its `files` may lie in subfolders, as STAMP's do. Each is named after its slide."""

    def __init__(self, folder: PathLike) -> None:
        self.path = Path(absolute_path(Path(folder).expanduser()))
        if not self.path.is_dir():
            raise InputError(f"--features {folder}: no such folder. Give the one that holds a .h5 file for each slide.")
        found = (path.relative_to(self.path) for path in self.path.rglob(f"*{FEATURES_SUFFIX}"))
        self.files = sorted(self.path / path for path in found if not any(part[0] == "." for part in path.parts))
        if not self.files:
            raise InputError(
                f"--features {folder}: it holds no .h5 file. Give the folder that has one for each slide, with "
                "features and coords. Files of .pt or .npy have no coords."
            )
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for path in self.files:
            self._by_name[fold_name(path.stem)].append(path)

    def find(self, slide: str) -> str:
        """The file for a slide's path or name, or "". Namesakes are told apart by their folders."""
        *folders, name = PureWindowsPath(fold_name(slide)).parts or [""]
        spellings = spell_file_name(name)
        files = next((self._by_name[spelling] for spelling in spellings if spelling in self._by_name), [])
        files = [path for path in files if not _is_of_neighbour(path, Path(slide))]
        shared = [_count_shared(folders, path) for path in files]
        closest = [path for path, count in zip(files, shared, strict=True) if count == max(shared)]
        if len(closest) > 1:
            names = listed(path.relative_to(self.path) for path in closest)
            raise InputError(f"{self.path}: each of {names} could be of {slide}. Give --features one of those folders.")
        return str(closest[0]) if closest else ""

    def attach(self, files: pd.DataFrame, problems: Problems) -> pd.DataFrame:
        """The rows of `list_files` whose slide has a file here, with that as `features`."""
        if not files["is_slide"].all():
            raise InputError(
                f"{problems.name}: --features is for slides, and these are patches. Leave it out, or give the slides."
            )
        sources = files["source"].unique()
        found = {source: source if source.endswith(FEATURES_SUFFIX) else self.find(source) for source in sources}
        files = files.assign(features=files["source"].map(found))
        lacking = files["id"][files["features"] == ""].unique()
        problems.reject(
            [f"{name}: it has no file in {self.path}." for name in lacking],
            f"{self.path} has no feature file for {counted(len(lacking), 'slide')}: {listed(lacking)}. "
            "Name each file after its slide, or list the slides that have one in a label table.",
        )
        files = files[files["features"] != ""].reset_index(drop=True)
        slides = files.drop_duplicates("source")
        for file in slides["features"][slides["features"].duplicated()]:
            raise InputError(
                f"{file}: it could be of {listed(slides['source'][slides['features'] == file])}. "
                "Put each slide's file in a subfolder that is named as the slide's is."
            )
        return files


def _is_of_neighbour(file: Path, slide: Path) -> bool:
    """Whether the file's folder is named as one beside the slide's, which holds a namesake."""
    is_elsewhere = slide.is_absolute() and file.parent.name != slide.parent.name
    return is_elsewhere and (slide.parent.parent / file.parent.name / slide.name).exists()


def _count_shared(folders: Sequence[str], file: Path) -> int:
    """How many of the last folders are the same."""
    pairs = zip(reversed(folders), reversed(file.parent.parts), strict=False)
    same = [theirs == fold_name(ours) for theirs, ours in pairs]
    return [*same, False].index(False)

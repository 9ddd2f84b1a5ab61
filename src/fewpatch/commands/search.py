"""`fewpatch search`: the patches most like an example."""

import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fewpatch.errors import InputError
from fewpatch.model.model import Model, load_model
from fewpatch.patches.label_tables import make_label_table
from fewpatch.patches.loading import Data, load
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.sources.slides import SlideOptions, patches_at
from fewpatch.patches.tables import read_table
from fewpatch.retrieval.pool import encoder_of, field_of
from fewpatch.retrieval.search import rank_by_similarity
from fewpatch.slides.readers.formats import is_slide
from fewpatch.storage.files import PathLike, output_folder, write_csv

_POSITION = re.compile(r"(.+)[:@]\s*(\d{1,9})\s*,\s*(\d{1,9})")
_SHOWN = 20


@dataclass(frozen=True, eq=False)
class Hits:
    """`table` has `id`, `label`, `slide`, `source`, `x`, `y` and `similarity` (a cosine), the most alike first."""

    table: pd.DataFrame
    searched: int
    path: Path | None
    failed: int

    def summary(self) -> str:
        found = f"the {len(self.table):,} most alike of {self.searched:,} patches"
        shown = self.table.head(_SHOWN).itertuples()
        lines = [f"{row.similarity:6.3f}  {row.id}  {row.label}".rstrip() for row in shown]
        return "\n".join([*lines, f"Wrote {self.path}: {found}." if self.path else f"Found {found}; -o saves them."])


def search(
    data: Data,
    query: PathLike,
    out: PathLike | None = None,
    *,
    k: int = 20,
    model: PathLike | Model | None = None,
    backbone: str | None = None,
    mpp: float | None = None,
    at_mpp: float | None = None,
    patch_size: int | None = None,
    slide_options: SlideOptions = SlideOptions(),
    device: str = "auto",
) -> Hits:
    """Find the `k` patches of `data` most like `query`, and write them to the label sheet `out` if one is named.

    `query` is an image file, or a patch's top-left corner on a slide in level-0 pixels: "slide.svs:1200,3400".
    A `model`, or an encoder from `pretrain`, brings its own network, patch size and resolution.
    """
    if k < 1:
        raise InputError(f"-k {k}: ask for 1 or more patches.")
    source, corner = _parse(query, data)
    sheet = None if out is None else Path(out)
    if sheet and sheet.suffix.lower() != ".csv":
        raise InputError(f"{sheet}: the hits are a CSV file. Give -o a name that ends in .csv.")
    known = None if model is None else load_model(model, allow_encoder=True)
    size_px, at_mpp = field_of(known, backbone, patch_size, at_mpp)

    def find() -> tuple[PatchSet, pd.DataFrame]:
        pool = load(
            data, mpp=mpp, size_px=size_px, at_mpp=at_mpp, tiles="all", skip_bad=True, slide_options=slide_options
        )
        example = _example(source, corner, pool, mpp)
        if sheet and sheet.exists():
            _spare_labels(sheet, pool)
        return pool, rank_by_similarity(encoder_of(known, backbone, pool.size_px), pool, example, k, device)

    if sheet is None:
        pool, hits = find()
    else:
        with output_folder(sheet.parent, "search", [sheet.name]):
            pool, hits = find()
            write_csv(sheet, make_label_table(hits, sheet, mpp).assign(similarity=hits["similarity"].to_numpy()))
    return Hits(hits[["id", "label", "slide", "source", "x", "y", "similarity"]], len(pool), sheet, pool.failed)


def _spare_labels(sheet: Path, pool: PatchSet) -> None:
    """Refuse to replace earlier hits in which someone has filled in labels."""
    table = pool.labelled().table
    columns = table["source"], table["x"], table["y"], table["label"]
    own = {(Path(source).name, str(x), str(y), label) for source, x, y, label in zip(*columns, strict=True)}
    for row in read_table(sheet, ["path", "label"], ["x", "y"]).itertuples():
        if row.label and (Path(row.path).name, row.x or "-1", row.y or "-1", row.label) not in own:
            raise InputError(f"{sheet} holds labels that {pool.name} does not. Move it, or choose another -o.")


def _parse(query: PathLike, data: Data) -> tuple[Path, tuple[int, int] | None]:
    """The query's file, which is also looked for in DATA's folder, and the corner that it names."""
    position = _POSITION.fullmatch(str(query).strip())
    path = Path(position[1] if position else query).expanduser()
    home = Path(data.name if isinstance(data, PatchSet) else data).expanduser()
    source = next((place for place in (path, home / path, home.parent / path) if place.exists()), None)
    if source is None:
        raise InputError(f"{path}: no such file. Give an example image, or a position such as slide.svs:1200,3400.")
    if position:
        return source, (int(position[2]), int(position[3]))
    if source.is_dir() or is_slide(source):
        raise InputError(f"{source}: this is more than one patch. Give an image, or a position: {source}:1200,3400.")
    return source, None


def _example(source: Path, corner: tuple[int, int] | None, pool: PatchSet, mpp: float | None) -> PatchSet:
    if corner is None:
        example = load(source, mpp=mpp, size_px=pool.size_px, at_mpp=pool.mpp)
    elif pool.mpp is None:
        raise InputError(f"{pool.name}: its resolution is unknown, so no slide can be cut to match it. Give --mpp.")
    else:
        place = pd.DataFrame([{"source": source, "x": corner[0], "y": corner[1]}])
        example = patches_at(place, mpp=mpp, size_px=pool.size_px, at_mpp=pool.mpp)
    if len(example) != 1:
        raise InputError(f"{source}: it gives {len(example):,} patches. Give one image, or one readable position.")
    return example

"""`fewpatch search`: the patches most like an example."""

import re
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from fewpatch.errors import InputError
from fewpatch.model.model import Model, load_model
from fewpatch.patches.field_of_view import FieldOfView
from fewpatch.patches.loading import Data, data_path, open_data
from fewpatch.patches.options import DataOptions, SlideOptions
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.sources.file_finder import absolute_path
from fewpatch.patches.sources.slides import patches_at, reopen_slide
from fewpatch.patches.tables.writing import make_label_table
from fewpatch.reports import contact_sheet
from fewpatch.reports.result import Result
from fewpatch.retrieval.pool import open_pool
from fewpatch.retrieval.search import rank_by_similarity
from fewpatch.slides.readers.formats import is_slide
from fewpatch.slides.readers.images import IMAGE_SUFFIXES
from fewpatch.storage.files import PathLike, write_csv
from fewpatch.storage.outputs import output_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_POSITION = re.compile(r"(.+)[:@]\s*(\d{1,9})\s*,\s*(\d{1,9})")
_SHOWN = 20


@dataclass(frozen=True, eq=False)
class Hits(Result):
    """`table` has `id`, `label`, `slide`, `source`, `x`, `y` and `similarity` (a cosine), the most alike first.

    `patches` are the same hits, with their pixels.
    """

    table: pd.DataFrame
    searched: int
    path: Path | None
    failed: int
    patches: PatchSet = field(repr=False)

    def summary(self) -> str:
        found = f"the {len(self.table):,} most alike of {self.searched:,} patches"
        shown = self.table.head(_SHOWN).itertuples()
        lines = [f"{row.similarity:6.3f}  {row.id}  {row.label}".rstrip() for row in shown]
        return "\n".join([*lines, f"Wrote {self.path}: {found}." if self.path else f"Found {found}; -o saves them."])

    def plot(self) -> "Figure":
        """The first hits, each with its similarity."""
        from fewpatch.reports import plots

        shown = self.table.head(_SHOWN)
        captions = [f"{row.similarity:.3f} {row.label}\n{row.id}" for row in shown.itertuples()]
        return plots.plot_picture(contact_sheet(self.patches.read(range(len(shown))), captions, columns=5))


def search(
    data: Data,
    query: PathLike,
    out: PathLike | None = None,
    *,
    k: int = 20,
    model: PathLike | Model | None = None,
    backbone: str | None = None,
    features: PathLike | None = None,
    mpp: float | None = None,
    at_mpp: float | None = None,
    patch_size: int | None = None,
    slide_options: SlideOptions = SlideOptions(),
    device: str = "auto",
) -> Hits:
    """Find the patches that look most like an example.

    Args:
        data, features, mpp, at_mpp, patch_size, slide_options: Where to look, and how to read it. See `load`.
        query: An image file, or a patch's top-left corner on a slide, in level-0 pixels: "slide.svs:1200,3400".
        out: A CSV file to write the hits to, as a label table.
        k: How many hits.
        model: A model or an encoder, which brings its own network, patch size and resolution.
        backbone, device: See `train`.

    Returns:
        The hits, the most alike first.

    Raises:
        InputError: The query is not one patch, or `out` holds someone's work.

    Example:
        >>> fewpatch.search("slides", "case-1.svs:1200,3400", k=5).table
    """
    if k < 1:
        raise InputError(f"-k {k}: ask for 1 or more patches.")
    source, corner = _parse_query(query, data)
    options = DataOptions(mpp, FieldOfView(patch_size, at_mpp), slides=slide_options, features=features)
    known, path = None if model is None else load_model(model, allow_encoder=True), None if out is None else Path(out)
    with output_table(path, "search") if path else nullcontext() as staging:
        pool = open_pool(data, options, known, backbone)
        example = _open_example(source, corner, options.at(pool.patches.size_px, pool.patches.mpp), pool.patches)
        hits = rank_by_similarity(pool, example, k, device)
        if path and staging:
            write_csv(
                staging / path.name, make_label_table(hits, path, pool.patches).assign(similarity=hits["similarity"])
            )
    table = hits[["id", "label", "slide", "source", "x", "y", "similarity"]]
    keys = pool.patches.table["key"].reset_index(drop=True).drop_duplicates()
    found = pool.patches.take(keys.index[pd.Index(keys).get_indexer(hits["key"])])
    return Hits(table, len(pool.patches), path, pool.patches.failed, found)


def _parse_query(query: PathLike, data: Data) -> tuple[Path, tuple[int, int] | None]:
    """The query's file, which is also looked for in DATA's folder, and the corner that it names."""
    position = _POSITION.fullmatch(str(query).strip())
    path = Path(position[1] if position else query).expanduser()
    home = data_path(data)
    source = next((place for place in (path, home / path, home.parent / path) if place.exists()), None)
    if source is None:
        raise InputError(f"{path}: no such file. Give an example image, or a position such as slide.svs:1200,3400.")
    if position:
        return source, (int(position[2]), int(position[3]))
    if source.is_dir() or is_slide(source) or source.suffix.lower() not in IMAGE_SUFFIXES:
        raise InputError(f"{source}: this is more than one patch. Give an image, or a position: {source}:1200,3400.")
    return source, None


def _open_example(source: Path, corner: tuple[int, int] | None, options: DataOptions, pool: PatchSet) -> PatchSet:
    if pool.origin and not (corner and (pool.table["source"] == absolute_path(source)).any()):
        raise InputError(f"{source}: with --features, give a place on one of DATA's slides, as slide.svs:1200,3400.")
    if corner is None:
        return open_data(source, options)
    if pool.mpp is None:
        raise InputError(f"{pool.name}: its resolution is unknown, so no slide can be cut to match it. Give --mpp.")
    slide = reopen_slide(pool, absolute_path(source), options.fallback_mpp)
    example = patches_at(slide, [corner[0]], [corner[1]], pool.size_px, pool.mpp)
    example.read([0])  # a damaged place is refused here
    return example

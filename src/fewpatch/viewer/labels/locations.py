"""Between the places that the store keeps and the rows of today's pool, which may be cut at another size."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from fewpatch.patches.patchset import PatchSet, Rows
from fewpatch.patches.readers import join_sets
from fewpatch.patches.sources.slides import patches_at, reopen_slide
from fewpatch.slides.slide import Slide
from fewpatch.slides.stored_tiles import NO_TILE
from fewpatch.viewer.labels.store import Place

_SQUARE = ["slide_key", "x", "y"]


def locate_rows(pool: PatchSet, rows: Rows) -> list[Place]:
    """These rows as the store keeps them."""
    table = pool.table.iloc[rows]
    content = table["slide_key"].where(table["slide_key"] != "", table["key"])
    columns = content, table["id"], table["x"], table["y"], table["extent"]
    return [
        Place._make((*values, _describe_field_of_view(pool)))
        for values in zip(*(c.tolist() for c in columns), strict=True)
    ]


def open_slides(pool: PatchSet) -> list[Slide]:
    """The slides that the pool's tiles lie on, in order of appearance. A copy of a slide is the same slide."""
    tiles = pool.table[pool.table["slide_key"] != ""].drop_duplicates("slide_key")
    return [reopen_slide(pool, source) for source in tiles["source"]]


def add_places(pool: PatchSet, slides: list[Slide], places: Collection[Place]) -> PatchSet:
    """The pool with a patch centred on each of these places, each tile once, and each slide's tiles together."""
    table, parts = pool.table, [pool]
    wanted = _recut(pool, slides, places)
    wanted = wanted[_find(table, wanted, _SQUARE) < 0].drop_duplicates(_SQUARE)
    ids = table.drop_duplicates("slide_key").set_index("slide_key")
    for slide in slides:
        some = wanted[wanted["slide_key"] == slide.key]
        if len(some) and pool.mpp:
            added = patches_at(slide, some["x"], some["y"], pool.size_px, pool.mpp)
            parts.append(replace(added, table=added.table.assign(**ids.loc[slide.key, ["slide", "patient"]])))
    whole = join_sets(parts)
    pool = replace(pool, table=whole.table, reader=whole.reader)
    labelled_first = pool.take(np.argsort(pool.targets < 0, kind="stable")).table
    copies = (labelled_first["slide_key"] != "") & labelled_first.duplicated(_SQUARE)
    pool = pool.take(~copies.reindex(pool.table.index).to_numpy())
    return pool.take(np.argsort(owners(pool, slides), kind="stable"))


def owners(pool: PatchSet, slides: list[Slide]) -> Rows:
    """Each patch's index in `slides`, or -1 for an image file."""
    return np.asarray(pd.Index([slide.key for slide in slides]).get_indexer(pool.table["slide_key"]), np.int64)


def find_rows(pool: PatchSet, slides: list[Slide], places: Collection[Place]) -> Rows:
    """Each place's row in the pool, or -1.

    An image is known by its pixels, so that it may be renamed. Its name is trusted only where another field has
    changed the pixels, so that a different image under an old name gets no label.
    """
    stored = _tabulate(places).rename(columns={"content": "key", "name": "id"})
    rows = np.full(len(stored), -1, np.int64)
    squares = _recut(pool, slides, places)
    rows[squares.index] = _find(pool.table, squares, _SQUARE)
    is_image, refitted = (stored["x"] < 0).to_numpy(), (stored["field"] != _describe_field_of_view(pool)).to_numpy()
    for columns, allowed in (["key", "id"], is_image), (["key"], is_image), (["id"], is_image & refitted):
        lacking = allowed & (rows < 0)
        rows[lacking] = _find(pool.table, stored[lacking], columns)
    return rows


def find_grid_rows(pool: PatchSet, slides: list[Slide], places: Collection[Place]) -> tuple[Rows, Rows]:
    """Positions in `places` of those cut at another size, paired with the rows of the grid tiles that they stand for.

    Those are the tiles whose centres lie in a larger place, or the one tile under the centre of a smaller.
    """
    squares = _recut(pool, slides, places)
    tiles = squares[squares["side"] != squares["extent"]].reset_index(names="place")
    for axis in "xy":
        centre, reach = tiles[axis] + tiles["side"] / 2, tiles[["extent", "side"]].max(axis=1) / 2
        first, stop = (np.floor((centre + way * reach) / tiles["side"] + 0.5).astype(np.int64) for way in (-1, 1))
        tiles = tiles.assign(**{axis: first}).loc[tiles.index.repeat(stop - first)]
        steps = tiles.groupby(level=0).cumcount().to_numpy()
        tiles = tiles.assign(**{axis: (tiles[axis] + steps) * tiles["side"]}).reset_index(drop=True)
    rows = _find(pool.table, tiles, _SQUARE)
    return tiles["place"].to_numpy(np.int64)[rows >= 0], rows[rows >= 0]


def _describe_field_of_view(pool: PatchSet) -> str:
    return f"{pool.size_px} px" + (f" at {pool.mpp:g} µm/px" if pool.mpp else "")


def _tabulate(places: Collection[Place]) -> pd.DataFrame:
    return pd.DataFrame(list(places), columns=Place._fields).astype(dict.fromkeys(["x", "y", "extent"], np.int64))


def _recut(pool: PatchSet, slides: list[Slide], places: Collection[Place]) -> pd.DataFrame:
    """The places that lie on these slides, as squares of today's `side` with the same centres."""
    table = _tabulate(places).rename(columns={"content": "slide_key"})
    sides = pool.table.drop_duplicates("slide_key").set_index("slide_key")["extent"]
    table = table[table["slide_key"].isin([slide.key for slide in slides])]
    table = table.assign(side=table["slide_key"].map(sides).astype(np.int64))
    if pool.origin:
        return _move_to_stored_tiles(table, slides)
    for axis, length in ("x", "width"), ("y", "height"):
        room = table["slide_key"].map({slide.key: getattr(slide, length) for slide in slides}) - table["side"]
        table[axis] = (table[axis] + (table["extent"] - table["side"]) / 2).round().clip(0, room).astype(np.int64)
    return table


def _move_to_stored_tiles(table: pd.DataFrame, slides: list[Slide]) -> pd.DataFrame:
    """Each place as the tile that holds its centre. One that no tile holds is left out."""
    moved = [table[:0]]
    for slide in slides:
        own = table[table["slide_key"] == slide.key]
        if slide.stored and len(own):
            rows = slide.stored.locate(own[["x", "y"]].add(own["extent"] / 2, axis=0))
            x, y = slide.stored.corners[rows].T
            moved.append(own.assign(x=x, y=y)[rows != NO_TILE])
    return pd.concat(moved)


def _find(table: pd.DataFrame, wanted: pd.DataFrame, columns: list[str]) -> Rows:
    """For each wanted row, the position of the first row of `table` with the same values in `columns`, or -1."""
    if wanted.empty:
        return np.zeros(0, np.int64)
    firsts = table[columns].assign(row=np.arange(len(table))).drop_duplicates(columns)
    return np.asarray(wanted[columns].merge(firsts, how="left", on=columns)["row"].fillna(-1), np.int64)

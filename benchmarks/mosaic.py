"""Mosaic slides: patches laid side by side and written as a tiled JPEG pyramid in Aperio's style.

A mosaic has real pixels and a known answer, but no real architecture. Name it as a mosaic beside any figure.

    python benchmarks/mosaic.py PATCHES OUT.svs --mpp 0.495 --side 100000 --tiles 20000
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from fewpatch.commands.load import load
from fewpatch.storage.files import atomic

GLASS = -1
GLASS_LEVEL = 244
TILE_PX = 256
JPEG_QUALITY = 90
LEVEL_STEP = 4
TOP_LEVEL_PX = 1024


def write_mosaic(path: Path, patches: np.ndarray, layout: np.ndarray, mpp: float, tile_px: int = TILE_PX) -> Path:
    """Write the slide whose tile (row, column) is `patches[layout[row, column]]`, or glass where that is GLASS.

    `patches` is (n, side, side, 3) uint8. Besides them, memory holds about one stored tile, whatever the slide's size.
    """
    side = patches.shape[1]
    height, width = (count * side for count in layout.shape)
    factors = [1]
    while max(height, width) / factors[-1] > TOP_LEVEL_PX and min(height, width) >= factors[-1] * LEVEL_STEP:
        factors.append(factors[-1] * LEVEL_STEP)
    with atomic(path) as partial, tifffile.TiffWriter(partial, bigtiff=height * width > 2**31) as tiff:
        for factor in factors:
            shape = height // factor, width // factor
            tiff.write(
                _tiles(patches, layout, factor, shape, tile_px),
                shape=(*shape, 3),
                dtype=np.uint8,
                tile=(tile_px, tile_px),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(2, 2),
                metadata=None,
                description=f"Aperio Image Library (a mosaic of patches)\n{width}x{height} ({tile_px}x{tile_px}) "
                f"JPEG/RGB Q={JPEG_QUALITY}|AppMag = {10 / mpp:.0f}|MPP = {mpp}",
            )
    return path


def _tiles(
    patches: np.ndarray, layout: np.ndarray, factor: int, shape: tuple[int, int], tile_px: int
) -> Iterator[bytes]:
    """One level's stored tiles in order, each as a JPEG."""
    side = patches.shape[1]
    small_px = math.ceil(side / factor)
    if factor > 1:
        patches = np.stack(
            [Image.fromarray(patch).resize((small_px, small_px), Image.Resampling.BOX) for patch in patches]
        )

    def encoded(pixels: np.ndarray) -> bytes:
        return bytes(imagecodecs.jpeg8_encode(pixels, level=JPEG_QUALITY, subsampling="420"))

    def spans(length: int, count: int) -> list[tuple[slice, np.ndarray]]:
        """For each stored tile on one axis: the patches that it crosses, and its pixels' places in a strip of those."""
        found = []
        for start in range(0, length, tile_px):
            centres = np.minimum(np.arange(start, start + tile_px) * factor + factor // 2, count * side - 1)
            places = centres * small_px // side
            first, last = places[0] // small_px, places[-1] // small_px
            found.append((slice(first, last + 1), places - first * small_px))
        return found

    glass = encoded(np.full((tile_px, tile_px, 3), GLASS_LEVEL, np.uint8))
    across = spans(shape[1], layout.shape[1])
    for rows, y in spans(shape[0], layout.shape[0]):
        for columns, x in across:
            chosen = layout[rows, columns]
            if (chosen == GLASS).all():
                yield glass
                continue
            block = patches[chosen]
            block[chosen == GLASS] = GLASS_LEVEL
            block = block.swapaxes(1, 2).reshape(len(chosen) * small_px, -1, 3)
            yield encoded(block.take(y, 0).take(x, 1))


def disc(shape: tuple[int, int], count: int, centre: tuple[float, float] | None = None) -> np.ndarray:
    """A mask of the `count` tiles nearest to `centre` (row, column), which defaults to the middle."""
    row, column = centre or ((shape[0] - 1) / 2, (shape[1] - 1) / 2)
    distances = np.hypot(np.arange(shape[0])[:, None] - row, np.arange(shape[1]) - column)
    mask = np.zeros(shape, bool)
    mask.flat[np.argsort(distances, axis=None, kind="stable")[:count]] = True
    return mask


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a square mosaic slide with a disc of tissue in its middle.")
    parser.add_argument("patches", help="a folder or label table of patches")
    parser.add_argument("out", type=Path)
    parser.add_argument("--mpp", type=float, required=True, help="the patches' µm/px")
    parser.add_argument("--side", type=int, default=20_000, help="the slide's least side in pixels")
    parser.add_argument("--tiles", type=int, default=5000, help="tiles of tissue")
    parser.add_argument("--distinct", type=int, default=1000, help="the most patches to draw from")
    options = parser.parse_args()
    patches, rng = load(options.patches, mpp=options.mpp), np.random.default_rng(0)
    pixels = patches.read(np.sort(rng.permutation(len(patches))[: options.distinct]))
    shape = (math.ceil(options.side / patches.size_px),) * 2
    layout = np.where(disc(shape, options.tiles), rng.integers(len(pixels), size=shape), GLASS)
    write_mosaic(options.out, pixels, layout, options.mpp)
    print(f"Wrote {options.out}: a mosaic {shape[0] * patches.size_px:,} px square, {(layout != GLASS).sum():,} tiles.")


if __name__ == "__main__":
    main()

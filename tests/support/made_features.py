"""Generated feature files in the layouts of TRIDENT, CLAM and STAMP, for the slides of `made_slides`.

A tile's features tell the letter under its centre, so every answer is known.
"""

import h5py
import made_slides
import numpy as np

WIDTH, TILE = 12, 32
NAMES = {"a": "tumour", "b": "stroma"}
TOOLS = "TRIDENT", "CLAM", "STAMP"


def lay_tiles(tool, layout=made_slides.LAYOUT):
    """The corners (x, y) of the tiles on tissue, in no order. CLAM starts a lattice at each piece of tissue."""
    corners = []
    for letter, shift in ("a", -5), ("b", 7):
        cells = np.array(sorted(made_slides.cells(letter, layout)), int).reshape(-1, 1, 2)
        quarters = (cells + TILE * np.array([[0, 0], [0, 1], [1, 0], [1, 1]])).reshape(-1, 2)
        corners.append(quarters + (shift if tool == "CLAM" else 0))
    return np.random.default_rng(0).permutation(np.concatenate(corners))


def name_tiles(corners, layout=made_slides.LAYOUT):
    """The class under each tile's centre."""
    return [NAMES[layout[y][x]] for x, y in (np.asarray(corners) + TILE // 2) // made_slides.CELL]


def write_features(path, tool, layout=made_slides.LAYOUT, seed=0, width=WIDTH, encoder="uni_v1", mpp=0.5):
    corners = lay_tiles(tool, layout)
    features = np.random.default_rng(seed).normal(size=(len(corners), width)).astype(np.float32)
    features[np.array(name_tiles(corners, layout)) == "tumour", :6] += 4
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        if tool == "STAMP":
            file["feats"], file["coords"] = features.astype(np.float16), (corners * mpp).astype(np.float32)
            file.attrs.update(extractor=encoder, unit="um", tile_size_um=TILE * mpp, tile_size_px=28)
            return path
        file.create_dataset("features", data=features, chunks=(1, width))
        file["coords"] = corners
        if tool == "TRIDENT":
            file["features"].attrs.update(name=path.stem, encoder=encoder)
            file["coords"].attrs.update(
                patch_size=TILE, patch_size_level0=TILE, level0_magnification=20, target_magnification=20, overlap=0
            )
            file["coords"].attrs.update(level0_width=len(layout[0]) * 64, level0_height=len(layout) * 64)
    return path


def write_cohort(folder, tool, seeds=range(3), with_slides=True):
    """Annotated slides in `slides`, and their files in `features`. Returns both folders."""
    for seed in seeds:
        slide = made_slides.annotated_slide(folder / "slides" / f"case.{seed}.tif", seed=seed, names=NAMES)
        write_features(folder / "features" / f"case.{seed}.h5", tool, seed=seed)
        if not with_slides:
            slide.unlink()
    return folder / "slides", folder / "features"

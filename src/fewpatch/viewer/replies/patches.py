"""Patches as the cards of a grid, or as suggestions."""

from fewpatch.inference.projection import Embeddings
from fewpatch.patches.patchset import Mask, Rows
from fewpatch.viewer.replies import Json
from fewpatch.viewer.session import Session


def describe_patches(session: Session, rows: Rows, probabilities: Embeddings | None, known: Mask) -> list[Json]:
    """`label` and `likeliest` are targets or None; `slide` is an index or None. The arrays follow `rows`."""
    now, described = session.history.now, []
    for place, (row, patch) in enumerate(zip(rows.tolist(), session.pool.table.iloc[rows].itertuples(), strict=True)):
        shares = probabilities[place] if probabilities is not None and known[place] else None
        described.append(
            {
                "row": row,
                "name": patch.id,
                "slide": int(session.owners[row]) if session.owners[row] >= 0 else None,
                "x": patch.x,
                "y": patch.y,
                "label": int(now.targets[row]) if now.labelled[row] else None,
                "skipped": bool(now.skipped[row]),
                "likeliest": None if shares is None else int(shares.argmax()),
                "probability": None if shares is None else float(shares.max()),
            }
        )
    return described


def describe_predicted(session: Session, rows: Rows) -> list[Json]:
    """As `describe_patches`, with what the quick fit says of each."""
    ready = session.embedder.ready[rows]
    return describe_patches(session, rows, session.learner.predict(session.history.now, rows), ready)


def describe_unseen(session: Session, rows: Rows) -> list[Json]:
    """As `describe_patches`, with nothing that could sway a label: no prediction, and no file's name."""
    described = describe_patches(session, rows, None, session.embedder.ready[rows])
    for patch, key in zip(described, session.pool.table["key"].iloc[rows], strict=True):
        patch["name"] = f"Image {key[:6]}" if patch["slide"] is None else f"Tile at {patch['x']}, {patch['y']}"
    return described

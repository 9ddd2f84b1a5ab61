"""Save model: the exact fit, or the given model with its corrections."""

from collections import Counter
from pathlib import Path

import numpy as np
import torch

from fewpatch.errors import InputError
from fewpatch.evaluation.estimate import NOT_ESTIMATED
from fewpatch.model.model import Model, private_file
from fewpatch.model.token_head import TokenHead
from fewpatch.storage.outputs import replacing
from fewpatch.viewer.exports.written import Written, spell_command, writing
from fewpatch.viewer.learning.given_model import GivenModel
from fewpatch.viewer.learning.trainer import TOO_FEW_CLASSES
from fewpatch.viewer.session import MODEL, Session

SAVE_WAIT_S = 120
CHOSEN_WHILE_LABELLING = "The patches were chosen while labelling, so they are not a fair sample."


def save_model(session: Session) -> Written:
    """Write the model that `train` would make or, with a given model, that model as the labels have corrected it."""
    notes = []
    if session.given:
        model = _correct_model(session, session.given)
        notes.append(f"It is the given model, corrected by your labels. {NOT_ESTIMATED}")
        if session.given.model.slide_head:
            notes.append("It makes no calls on whole slides, since those were fitted to the uncorrected tiles.")
    else:
        model = session.trainer.finish().model
        estimate = model.provenance["estimate"]
        if estimate and CHOSEN_WHILE_LABELLING not in estimate["caveat"]:
            estimate["caveat"] = f"{estimate['caveat']} {CHOSEN_WHILE_LABELLING}".strip()
    with writing, replacing(session.project, [private_file(Path(MODEL)).name, MODEL]) as staging:
        model.save(staging / MODEL)
    if model.mpp is None:
        notes.append("The patches' µm/px is unknown, so it cannot map slides. For that, start `view` again with --mpp.")
    path, options = session.project / MODEL, session.launch.options
    data = Path(session.pool.name).absolute()
    words = ["predict", path, data if data.exists() else "DATA", "-o", "predictions"]
    words += ["--mpp", options.fallback_mpp] if options.fallback_mpp else []
    return Written([path], spell_command(session, words), notes)


def _correct_model(session: Session, given: GivenModel) -> Model:
    now, embedder, old = session.history.now, session.embedder, given.model
    waiting = not embedder.wait_for(now.training, SAVE_WAIT_S) and embedder.running
    if now.used and old.token_head:
        waiting |= session.fine_maps.fetch("saving", session.token_learner.list_missing(now), SAVE_WAIT_S) > 0
    if waiting:
        raise InputError("Some labelled patches are not embedded yet. Try again in a moment.")
    lineup, fit = given.line_up(now), session.learner.fit(now)
    if lineup is None:
        raise InputError(TOO_FEW_CLASSES)
    token_head = None
    if old.token_head:
        tokens = session.token_learner.fit(now)
        assert tokens
        token_head = TokenHead(torch.from_numpy(tokens.weight), torch.from_numpy(tokens.bias))
    patches = now.patches(np.flatnonzero(now.labelled))
    leakage = old.leakage.including(patches, "labelled")
    if fit and embedder.sample:
        leakage = leakage.including(embedder.sample.patches, "unlabelled")
    corrections = Counter(old.provenance.get("corrections", {})) + Counter(patches.table["label"])
    provenance = old.provenance | {"estimate": None, "corrections": dict(corrections)}
    colours = {now.classes.names[target]: now.colours[target] for target in lineup.targets}
    head = given.build_head(lineup, fit.linear if fit else None)
    return Model(old.encoder, head, token_head, colours, (old.size_px, old.mpp), old.ood, leakage, provenance)

"""Running patches at a lower precision, and again in float32 wherever its rounding could change a result."""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from fewpatch.inference.near_ties import find_unsafe_patches, find_unsafe_tiles, measure_lead_error, measure_leads
from fewpatch.inference.precision import exact_runtime
from fewpatch.inference.predictions import Floats32, Predictions
from fewpatch.inference.quantise import signed_weights_overflow
from fewpatch.inference.runtime import Runtime
from fewpatch.model.model import Model
from fewpatch.model.token_head import add_context_to_each
from fewpatch.patches.patchset import Mask, Rows, split_rows

PILOT_PATCHES = 128
CHECKED_PATCHES = 32  # of those, which also run in float32
# The share of float32's time that a lower precision saves. With more patches than this to run again, it is a loss.
SAVED_SHARE = 0.6
SAVED_SHARE_WITHOUT_VNNI = 0.33
MAX_UNSAFE = 0.75  # of the patches; past this the rounding is too large for a lead to vouch for any
MIXED_TILES = 1024

Fill = Callable[[Rows, Runtime, str], None]  # runs these rows into the predictions, under this name of a task


def fill_checked(found: Predictions, model: Model, fast: Runtime, fill: Fill) -> str:
    """Fill every row of `found`, and return the precision used.

    A pilot sample measures the rounding. Where it shows so many near ties that `fast` would save nothing, all the
    patches run in float32.
    """
    rows, check = np.arange(len(found.valid)), _Check(found, model, fast, fill)
    pilot = np.linspace(0, len(rows) - 1, PILOT_PATCHES).astype(int)
    check.run_fast(pilot, "Measuring the rounding")
    check.settle(pilot[:: PILOT_PATCHES // CHECKED_PATCHES], "Measuring the rounding")
    is_slow_int8 = fast.uses_onnx and signed_weights_overflow()
    if check.find_unsafe(pilot).mean() > (SAVED_SHARE_WITHOUT_VNNI if is_slow_int8 else SAVED_SHARE):
        fill(rows[~check.settled], check.exact, "Classifying patches")
        return check.exact.name
    check.run_fast(np.setdiff1d(rows, pilot), "Classifying patches")
    unsafe = check.find_unsafe(rows)
    while (unsafe & ~check.settled).any():
        check.settle(rows[(unsafe | (unsafe.mean() > MAX_UNSAFE)) & ~check.settled], "Settling near ties")
        # Near ties may be of a tissue that the pilot missed, and show a larger error than it did.
        unsafe |= check.find_unsafe_labels(rows)
    check.remove_shift()
    return fast.name


class _Check:
    """What the lower precision gave for each patch, and which patches have since been `settled` in float32."""

    def __init__(self, found: Predictions, model: Model, fast: Runtime, fill: Fill) -> None:
        self.found, self.model, self.fast, self.fill = found, model, fast, fill
        self.exact = exact_runtime(model.encoder, fast.device)
        self.settled, self.logits = np.zeros(len(found.valid), bool), np.empty_like(found.probabilities)
        # A CNN's tokens round so much that most tiles would be run twice.
        self.checks_tokens = found.tokens is not None and not fast.has_int8_convolutions
        self.leads = np.empty((len(found.valid), model.encoder.token_side**2 if self.checks_tokens else 0), np.float32)
        self.token_error, self.token_shift = 0.0, np.zeros(len(model.classes))

    def run_fast(self, rows: Rows, task: str) -> None:
        self.fill(rows, self.fast, task)
        self.logits[rows] = self._read_logits(rows)
        if self.checks_tokens:
            for part in split_rows(len(rows), MIXED_TILES):
                self.leads[rows[part]] = measure_leads(self._mix_tokens(rows[part]))

    def settle(self, rows: Rows, task: str) -> None:
        """Run these rows again in float32. The first call measures the tokens' rounding."""
        sample = self._mix_tokens(rows) if self.checks_tokens and not self.settled.any() else None
        before = self._sum_tokens(rows)
        self.fill(rows, self.exact, task)
        self.settled[rows] = True
        self.token_shift += self._sum_tokens(rows) - before
        if sample is not None:
            self.token_error = measure_lead_error(sample, self._mix_tokens(rows))

    def find_unsafe(self, rows: Rows) -> Mask:
        """Which of these rows must be settled, for their own labels or for the map."""
        unsafe = self.find_unsafe_labels(rows)
        return unsafe | find_unsafe_tiles(self.leads[rows], self.token_error) if self.checks_tokens else unsafe

    def find_unsafe_labels(self, rows: Rows) -> Mask:
        both = np.flatnonzero(self.settled)
        return find_unsafe_patches(self.logits[rows], self.logits[both], self._read_logits(both))

    def remove_shift(self) -> None:
        """Rounding also shifts each class's logit throughout the map, which would move the shares."""
        tokens = self.found.tokens
        if tokens is not None:
            shift = self.token_shift / np.count_nonzero(self.settled) / self.model.encoder.token_side**2
            np.add(tokens, shift.astype(np.float32), out=tokens, where=~self.settled[:, None, None, None])

    def _read_logits(self, rows: Rows) -> Floats32:
        return np.asarray(np.log(self.found.probabilities[rows].clip(1e-30)))

    def _sum_tokens(self, rows: Rows) -> npt.NDArray[np.float64]:
        tokens = self.found.tokens
        return np.zeros(len(self.model.classes)) if tokens is None else tokens[rows].sum((0, 1, 2), np.float64)

    def _mix_tokens(self, rows: Rows) -> Floats32:
        """These tiles' logits as a map would have them, (tiles, tokens, classes), but for context from other tiles."""
        assert self.found.tokens is not None
        tile_um = self.model.size_px * (self.model.mpp or 0)
        mixed = add_context_to_each(self.found.tokens[rows].astype(np.float32), tile_um)
        return mixed.reshape(len(rows), -1, mixed.shape[-1])

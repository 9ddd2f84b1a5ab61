"""The batch for each training step. It depends only on the seed and the step, so a run can resume anywhere."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fewpatch.patches.patchset import PatchSet, Rows, split_rows
from fewpatch.threads import map_in_threads
from fewpatch.training.finetune import augment, ranks
from fewpatch.training.finetune.objectives import views_needed
from fewpatch.training.recipe import Augmentation, Loop
from fewpatch.training.weights import balance_weights

HOST_BYTES = 2**30  # larger sets stream
GPU_SHARE = 0.4  # of its free memory
READ_BYTES = 2**26


class Batch(NamedTuple):
    """One step's inputs. `views` is 2 for the Pi losses, and otherwise 1."""

    pixels: Tensor  # uint8 (views · batch, side, side, 3)
    parameters: Tensor  # float32 (views · batch, augment.PARAMETERS)
    targets: Tensor  # int64 (batch,)


class BatchSource:
    """Patches larger than `crop_px` give a random crop from anywhere in them; others are padded by reflection.

    The batch is global: under torchrun each rank takes its own part of it, with its own augmentation.
    """

    def __init__(
        self, patches: PatchSet, crop_px: int, loop: Loop, settings: Augmentation, seed: int, device: torch.device
    ) -> None:
        self.patches, self.seed, self.device, self.views = patches, seed, device, views_needed(loop)
        self.share = max(2, math.ceil(min(loop.batch, len(patches)) / ranks.world()))
        self.batch = self.share * ranks.world()
        self.steps_per_epoch = math.ceil(len(patches) / self.batch)
        self.chances = balance_weights(patches) / len(patches) if loop.balance else None
        # A window this wide holds the crop at any angle, so only that much is moved and converted.
        self.window_px = min(patches.size_px, crop_px + 2 * math.ceil(crop_px * (2**0.5 - 1) / 2))
        self.zoom = crop_px / self.window_px
        self.settings = settings.model_copy(update={"pad": 0}) if self.window_px < patches.size_px else settings
        self.resident = self._load()
        self._order: tuple[int, Rows] | None = None

    def batches(self, first: int, stop: int) -> Iterator[Batch]:
        """The batches of these steps, on the device."""
        steps = range(first, stop)
        if self.resident is not None:
            batches: Iterator[Batch] = map(self._batch, steps)
        else:
            batches = map_in_threads(self._batch, steps, torch.get_num_threads())
        # Only the caller's thread transfers: on MPS, several at once can abort (pytorch#197805).
        for pixels, parameters, targets in batches:
            yield Batch(self._send(pixels).repeat(self.views, 1, 1, 1), self._send(parameters), self._send(targets))

    def rows(self, step: int) -> Rows:
        """The global batch. An epoch shows each patch once, and fills its last batch from its first."""
        epoch, within = divmod(step, self.steps_per_epoch)
        order = self._order
        if order is None or order[0] != epoch:
            rng, count = np.random.default_rng([self.seed, 0, epoch]), self.steps_per_epoch * self.batch
            size = len(self.patches)
            rows = rng.permutation(size) if self.chances is None else rng.choice(size, count, p=self.chances)
            order = self._order = epoch, np.resize(rows, count)
        return order[1][within * self.batch : (within + 1) * self.batch]

    def _batch(self, step: int) -> Batch:
        """With each patch's pixels once, and on the host unless they are resident."""
        rng, mine = np.random.default_rng([self.seed, 1, step]), slice(ranks.rank(), None, ranks.world())
        rows = self.rows(step)[mine]
        views = [augment.draw(self.settings, rng, self.batch, self.zoom)[mine] for _ in range(self.views)]
        corners = rng.integers(0, self.patches.size_px - self.window_px + 1, (self.batch, 2))[mine]
        if self.resident is None:
            pixels = self._windows(torch.from_numpy(self.patches.read(rows)), np.arange(len(rows)), corners)
            pixels = self._pin(pixels)
        else:
            pixels = self._windows(self.resident, rows, corners)
        parameters, targets = torch.from_numpy(np.concatenate(views)), torch.from_numpy(self.patches.targets[rows])
        return Batch(pixels, parameters, targets)

    def _windows(self, images: Tensor, rows: Rows, corners: Rows) -> Tensor:
        places = torch.from_numpy(np.column_stack([rows, corners]))
        row, top, left = (self._send(places) if images.device.type != "cpu" else places).unbind(1)
        if self.window_px == self.patches.size_px:
            return images[row]
        span = torch.arange(self.window_px, device=images.device)
        return images[row[:, None, None], (top[:, None] + span)[:, :, None], (left[:, None] + span)[:, None, :]]

    def _send(self, tensor: Tensor) -> Tensor:
        return self._pin(tensor).to(self.device, non_blocking=self.device.type == "cuda")

    def _pin(self, tensor: Tensor) -> Tensor:
        """From pinned memory a copy does not make the host wait for the GPU."""
        return tensor.pin_memory() if self.device.type == "cuda" and tensor.is_cpu else tensor

    def _load(self) -> Tensor | None:
        """All pixels on the device, if they fit."""
        count, side = len(self.patches), self.patches.size_px
        room = GPU_SHARE * torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else HOST_BYTES
        if count * side * side * 3 > room:
            return None
        pixels = torch.empty((count, side, side, 3), dtype=torch.uint8, device=self.device)
        for rows in split_rows(count, max(1, READ_BYTES // (side * side * 3))):
            pixels[rows[0] : rows[-1] + 1] = torch.from_numpy(self.patches.read(rows))
        return pixels

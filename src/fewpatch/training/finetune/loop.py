"""The one training loop. Pre-training is this loop with the slide as the label."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fewpatch import __version__
from fewpatch.console import log, progress
from fewpatch.errors import FewpatchError
from fewpatch.inference.devices import use_device
from fewpatch.model.model import to_arrays
from fewpatch.model.pixels import to_unit
from fewpatch.patches.patchset import PatchSet
from fewpatch.storage.files import digest
from fewpatch.storage.formats import digest_arrays
from fewpatch.training.finetune import ranks
from fewpatch.training.finetune.batches import BatchSource
from fewpatch.training.finetune.checkpoint import Checkpoint, State
from fewpatch.training.finetune.shrink import shrink_weights
from fewpatch.training.finetune.step import Network, Step
from fewpatch.training.recipe import Augmentation, Loop

CHECK_EVERY_STEPS = 10
SAVE_EVERY_S = 30.0
WARM_UP_SHARE = 0.1


@dataclass(frozen=True)
class TrainingLog:
    """How a run of the loop went."""

    steps: int
    losses: list[float]  # the mean of every CHECK_EVERY_STEPS steps, and of any that are left at the end

    @property
    def curve(self) -> pd.Series:
        """The losses, by the step at which each was taken."""
        ends = CHECK_EVERY_STEPS * np.arange(1, len(self.losses) + 1)
        return pd.Series(self.losses, pd.Index(ends.clip(max=self.steps), name="step"), name="loss")


@dataclass(eq=False)
class _Progress:
    """What a checkpoint holds besides the weights and the optimiser. `best` are the best epoch's weights."""

    done: int = 0
    losses: list[float] = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)
    best_correct: int = -1


def learning_rate(loop: Loop, step: int, steps: int, steps_per_epoch: int) -> float:
    """The rate for `step`, from 0, of a run of `steps`.

    An exponential schedule is cut short by a shorter run and stretched by a longer one. Squeezed into a short run it
    would end almost at once. The others always span the run.
    """
    if loop.schedule == "exponential":
        return loop.learning_rate * loop.decay ** min(step // steps_per_epoch, step * loop.epochs // steps)
    if loop.schedule == "drop":
        return loop.learning_rate * (loop.decay if 2 * step >= steps else 1)
    warmth = min(1, (step + 1) / (WARM_UP_SHARE * steps))
    return loop.learning_rate * warmth * (1 + math.cos(math.pi * step / steps)) / 2


def optimise(
    network: Network,
    patches: PatchSet,
    loop: Loop,
    settings: Augmentation,
    seed: int,
    device: torch.device,
    validation: PatchSet | None = None,
    checkpoint_path: Path | None = None,
) -> TrainingLog:
    """Train `network` in place on crops of its own size, and leave it on the CPU.

    With `loop.keep_best_epoch` and `validation`, it ends with the weights of the epoch most accurate on those.
    """
    weights = digest_arrays(to_arrays(network.state_dict()))
    described = [part.model_dump() for part in (network.encoder.info, network.head.info, loop, settings)]
    inputs = patches.key, validation and validation.key, weights, described, network.size_px, seed, ranks.world()
    checkpoint = Checkpoint(checkpoint_path, digest(inputs, __version__)) if checkpoint_path else None
    with use_device(device, f"Lower the batch with --set loop.batch={max(2, loop.batch // 2)}"):
        source = BatchSource(patches, network.size_px, loop, settings, seed, device)
        steps = loop.steps_for(len(patches))
        step = Step(network.train(), loop, source.settings, device, steps * source.batch * source.views)
        run = _resume(network, step, checkpoint)
        epoch_steps = max(source.steps_per_epoch, math.ceil(steps / loop.epochs))
        saved_at, dropout_generator = time.monotonic(), _find_generator(device)
        with progress("Training", steps, run.done) as meter:
            for done, batch in enumerate(source.batches(run.done, steps), run.done + 1):
                dropout_generator.manual_seed(hash((seed, done, ranks.rank())))
                step(batch, learning_rate(loop, done - 1, steps, source.steps_per_epoch))
                meter(1)
                if loop.keep_best_epoch and validation is not None and (done % epoch_steps == 0 or done == steps):
                    correct = _count_correct(network, validation, source.share, device)
                    if correct > run.best_correct:
                        run.best = {name: tensor.cpu().clone() for name, tensor in network.state_dict().items()}
                        run.best_correct = correct
                if done % CHECK_EVERY_STEPS and done < steps:
                    continue
                run.losses.append(_mean_loss(step, done - run.done, done, loop))
                run.done, meter.note = done, f"loss {run.losses[-1]:.3f}"
                if checkpoint and ranks.rank() == 0 and done < steps and time.monotonic() - saved_at >= SAVE_EVERY_S:
                    checkpoint.save(_gather_state(network, step, run))
                    saved_at = time.monotonic()
    step.optimiser.zero_grad()
    network.cpu().eval()
    if run.best:
        network.load_state_dict(run.best)
    if loop.shrink_to:
        shrink_weights(network.encoder, loop.shrink_to)
    return TrainingLog(steps, run.losses)


def _find_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    return torch.default_generator


def _mean_loss(step: Step, count: int, done: int, loop: Loop) -> float:
    loss = float(ranks.total(step.loss_sum)) / count / ranks.world()
    step.loss_sum.zero_()
    if not math.isfinite(loss):
        raise FewpatchError(
            f"The loss became {loss} by step {done}, so no model was saved. "
            f"Lower the learning rate with --set loop.learning_rate={loop.learning_rate / 10:g}."
        )
    return loss


@torch.no_grad()
def _count_correct(network: Network, patches: PatchSet, batch: int, device: torch.device) -> int:
    """Ranks take disjoint parts, of unequal size if need be, so that each patch counts once."""
    mine = np.arange(len(patches))[ranks.rank() :: ranks.world()]
    correct = torch.zeros((), dtype=torch.int64, device=device)
    network.eval()
    for start in range(0, len(mine), batch):
        rows = mine[start : start + batch]
        logits = network.head(network.encoder(to_unit(torch.from_numpy(patches.read(rows)).to(device))))
        correct += (logits.argmax(1) == torch.from_numpy(patches.targets[rows]).to(device)).sum()
    network.train()
    return int(ranks.total(correct))


def _gather_state(network: Network, step: Step, run: _Progress) -> State:
    moments = {f"adam{index}": values for index, values in step.optimiser.state_dict()["state"].items()}
    counts = {"done": torch.tensor(run.done), "best_correct": torch.tensor(run.best_correct)}
    counts["losses"] = torch.tensor(run.losses, dtype=torch.float64)
    return {"model": network.state_dict(), "best": run.best, "counts": counts, **moments}


def _resume(network: Network, step: Step, checkpoint: Checkpoint | None) -> _Progress:
    """Restore any checkpoint."""
    state = checkpoint.load() if checkpoint else None
    done = int(state["counts"]["done"]) if state else 0
    if ranks.from_writer(done) != done:
        raise FewpatchError("The ranks see different checkpoints. Put -o on a file system that all nodes share.")
    if state is None:
        return _Progress()
    network.load_state_dict(state["model"])
    for index, parameter in enumerate(step.optimiser.param_groups[0]["params"]):
        for name, saved in state.get(f"adam{index}", {}).items():
            # The fused optimiser needs each moment laid out in memory as its parameter is.
            like = parameter if name != "step" else parameter.new_zeros(())
            step.optimiser.state[parameter][name] = torch.empty_like(like, requires_grad=False).copy_(saved)
    log.info("Resuming from step %d.", done)
    counts = state["counts"]
    return _Progress(done, counts["losses"].tolist(), state.get("best", {}), int(counts["best_correct"]))

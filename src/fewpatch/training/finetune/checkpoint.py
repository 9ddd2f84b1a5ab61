"""The state of an unfinished run, from which it goes on exactly as if it had not been stopped."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fewpatch.model.model import to_arrays
from fewpatch.storage.formats import DamagedFile, FileFormat

CHECKPOINT_FORMAT = FileFormat("checkpoint", 2)
State = dict[str, dict[str, Tensor]]


@dataclass(frozen=True)
class Checkpoint:
    """`key` is a digest of the run's inputs: a checkpoint from other inputs, or a damaged one, is ignored."""

    path: Path
    key: str

    def save(self, state: State) -> None:
        flat = {f"{part}/{name}": tensor for part, tensors in state.items() for name, tensor in tensors.items()}
        CHECKPOINT_FORMAT.write(self.path, {"key": self.key}, to_arrays(flat))

    def load(self) -> State | None:
        try:
            header, arrays = CHECKPOINT_FORMAT.read(self.path)
        except DamagedFile:
            return None
        state: State = defaultdict(dict)
        for full_name, array in arrays.items():
            part, _, name = full_name.partition("/")
            state[part][name] = torch.tensor(array)
        return state if (header["key"], header["version"]) == (self.key, CHECKPOINT_FORMAT.version) else None

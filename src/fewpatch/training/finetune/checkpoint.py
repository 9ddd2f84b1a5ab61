"""The state of an unfinished run, from which it goes on exactly as if it had not been stopped."""

from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from fewpatch.model.model import checksum
from fewpatch.storage.files import write_bytes

State = dict[str, dict[str, Tensor]]


@dataclass(frozen=True)
class Checkpoint:
    """`key` is a digest of the run's inputs: a checkpoint from other inputs, or a damaged one, is ignored."""

    path: Path
    key: str

    def save(self, state: State) -> None:
        flat = {
            f"{part}/{name}": tensor.detach().cpu().contiguous()
            for part, tensors in state.items()
            for name, tensor in tensors.items()
        }
        write_bytes(self.path, safetensors.torch.save({**flat, self._seal(flat): torch.zeros(0)}))

    def load(self) -> State | None:
        try:
            found = safetensors.torch.load(self.path.read_bytes())
        except (OSError, SafetensorError):
            return None
        flat = {name: tensor for name, tensor in found.items() if "/" in name}
        if self._seal(flat) not in found:
            return None
        state: State = {}
        for name, tensor in flat.items():
            part, _, name = name.partition("/")
            state.setdefault(part, {})[name] = tensor
        return state

    def _seal(self, flat: dict[str, Tensor]) -> str:
        return self.key + checksum(flat)

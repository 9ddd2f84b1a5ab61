"""Model: an encoder and a head with all that is needed to use them, and the file that holds them."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import PositiveFloat, PositiveInt
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fewpatch.errors import InputError
from fewpatch.model.encoder import Encoder, EncoderInfo
from fewpatch.model.head import Head, HeadInfo
from fewpatch.model.leakage_record import LeakageRecord
from fewpatch.model.out_of_distribution import OutOfDistribution
from fewpatch.settings import Settings, validated
from fewpatch.slides.slide import ICC_POLICY
from fewpatch.storage.files import PathLike, digest, write_bytes

FORMAT_VERSION = 1


class _Header(Settings):
    format: str
    version: int
    classes: tuple[str, ...]
    size_px: PositiveInt
    mpp: PositiveFloat | None
    icc: str = ICC_POLICY
    encoder: EncoderInfo
    head: HeadInfo
    provenance: dict[str, Any]
    checksum: str


class Model(nn.Module):
    """Maps RGB in 0..1, (batch, 3, size_px, size_px) at `mpp`, to calibrated logits in the order of `classes`.

    What `pretrain` writes is a Model with no classes. `provenance` says how it was made, and holds no name or path.
    """

    def __init__(
        self,
        encoder: Encoder,
        head: Head,
        classes: tuple[str, ...],
        size_px: int,
        mpp: float | None,
        ood: OutOfDistribution | None = None,
        seen: LeakageRecord | None = None,
        provenance: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.head, self.ood = encoder, head, ood or OutOfDistribution(encoder.width)
        self.classes, self.size_px, self.mpp = classes, size_px, mpp
        self.seen, self.provenance = seen or LeakageRecord(), provenance or {}
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.encoder(images))
        return logits

    def key(self) -> str:
        """A digest of all that decides the predictions."""
        described = self.encoder.info.model_dump(), self.head.info.model_dump(), self.classes, self.size_px, self.mpp
        return digest(described, checksum(self._tensors()))

    def save(self, path: PathLike) -> None:
        tensors = self._tensors()
        header = _Header(
            format="model",
            version=FORMAT_VERSION,
            classes=self.classes,
            size_px=self.size_px,
            mpp=self.mpp,
            encoder=self.encoder.info,
            head=self.head.info,
            provenance=self.provenance,
            checksum=checksum(tensors),
        )
        write_bytes(Path(path), safetensors.torch.save(tensors, {"fewpatch": header.model_dump_json()}))

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {name.replace("ood.", "novelty."): tensor for name, tensor in self.state_dict().items()}
        tensors |= {"seen": torch.from_numpy(self.seen.marks.copy())}
        return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def checksum(tensors: dict[str, Tensor]) -> str:
    return digest(*(tensors[name].flatten().numpy().data for name in sorted(tensors)))


def read_model_header(path: Path) -> dict[str, Any] | None:
    """The description in a model file, or None if the file is not one."""
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["fewpatch"])
    except (OSError, SafetensorError, KeyError, ValueError):
        return None
    return header if isinstance(header, dict) and header.get("format") == "model" else None


def load_model(source: PathLike | Model, *, allow_encoder: bool = False) -> Model:
    """Open a model file. No connection is made and no code in the file is run."""
    if isinstance(source, Model):
        return source
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path}: no such file. Give the file that `fewpatch train` wrote.")
    if (values := read_model_header(path)) is None:
        raise InputError(f"{path}: not a fewpatch model, or cut short. Give the file that `fewpatch train` wrote.")
    if isinstance(version := values.get("version"), int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path}: model format {version} is newer than this fewpatch reads ({FORMAT_VERSION}). Upgrade fewpatch."
        )
    header = validated(_Header, values, path)
    if not header.classes and not allow_encoder:
        raise InputError(f"{path}: an encoder, with no classes yet. Run `fewpatch train DATA --init {path}` first.")
    tensors = safetensors.torch.load_file(path)
    damaged = InputError(f"{path}: the file is damaged. Copy it again, or train again.")
    if checksum(tensors) != header.checksum:
        raise damaged
    try:
        encoder = Encoder(header.encoder)
        head = Head(header.head, encoder.width, len(header.classes))
        ood = OutOfDistribution(encoder.width, len(tensors["novelty.anchors"]))
        seen = LeakageRecord(tensors.pop("seen").numpy().copy())
        model = Model(encoder, head, header.classes, header.size_px, header.mpp, ood, seen, header.provenance)
        model.load_state_dict({name.replace("novelty.", "ood."): tensor for name, tensor in tensors.items()})
    except (KeyError, RuntimeError, TypeError):
        raise damaged from None
    return model

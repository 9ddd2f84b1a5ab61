"""Model: an encoder and a head with all that is needed to use them, and the file that holds them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from fewpatch.errors import InputError
from fewpatch.model.encoder import Encoder, EncoderInfo
from fewpatch.model.head import Head, HeadInfo
from fewpatch.model.leakage_record import LeakageRecord
from fewpatch.model.out_of_distribution import OutOfDistribution
from fewpatch.model.slide_head import SlideHead
from fewpatch.model.stored_features import build_encoder
from fewpatch.model.token_head import TokenHead
from fewpatch.model.transformers_network import TransformersNetwork
from fewpatch.patches.sources.arrays import check_unit_range
from fewpatch.settings import Settings, validate_settings
from fewpatch.slides.colours import class_colours
from fewpatch.slides.readers.pyramid import Colour
from fewpatch.slides.slide import ICC_POLICY
from fewpatch.storage.files import PathLike, digest
from fewpatch.storage.formats import Arrays, DamagedFile, FileFormat, digest_arrays

MODEL_FORMAT = FileFormat("model", 2, checksum_v1=lambda path, header, arrays: digest_arrays(arrays))
PRIVATE_FORMAT = FileFormat("private ids", 1)
_NETWORK = "encoder.network."


class _ModelHeader(Settings):
    format: str = MODEL_FORMAT.name
    version: int = MODEL_FORMAT.version
    classes: tuple[str, ...]
    size_px: PositiveInt
    mpp: PositiveFloat | None
    icc: str = ICC_POLICY
    encoder: EncoderInfo
    head: HeadInfo
    provenance: dict[str, Any]
    has_private_ids: bool = False
    colours: tuple[Colour, ...] | None = None
    slide_head: SlideHead | None = None


class Model(nn.Module):
    """A trained classifier: a PyTorch module from pixels to calibrated logits. `train` and `load_model` make one.

    It takes float RGB in 0..1, (batch, 3, size_px, size_px), and gives (batch, classes).

    Attributes:
        classes: The class names, in the order of the logits. An encoder from `pretrain` has none.
        colours: Each class's RGB in maps and pictures.
        token_head: Classifies each token, for fine maps. Without one, slides are mapped by whole tiles.
        slide_head: Calls whole slides and patients from their tiles, if the model learned from their labels.
        size_px: The side of a patch, in pixels at `mpp`.
        mpp: The patches' µm/px, or None if training did not know it.
        ood: Scores how far features are out of the training distribution.
        leakage: Digests of the training data, for the leakage check.
        provenance: How it was made: the recipe, the seed, the label counts and the estimate. It holds no name or path.
        path: The file that it was last loaded from or saved to, if any.

    Example:
        >>> model = fewpatch.load_model("model.safetensors")
        >>> probabilities = model(torch.rand(4, 3, model.size_px, model.size_px)).softmax(1)
    """

    def __init__(
        self,
        encoder: Encoder,
        head: Head,
        token_head: TokenHead | None,
        classes: Mapping[str, Colour],
        field_of_view: tuple[int, float | None],
        ood: OutOfDistribution,
        leakage: LeakageRecord,
        provenance: dict[str, Any],
    ) -> None:
        super().__init__()
        self.encoder, self.head, self.token_head, self.ood = encoder, head, token_head, ood
        self.classes, self.colours = tuple(classes), tuple(classes.values())
        self.size_px, self.mpp = field_of_view
        self.leakage, self.provenance = leakage, provenance
        self.slide_head: SlideHead | None = None
        self.path: Path | None = None
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():  # a compiled graph cannot branch on values
            _check_images(images)
        logits: Tensor = self.head(self.encoder(images))
        return logits

    def key(self) -> str:
        """A digest of all that decides the predictions."""
        described = self.encoder.info.model_dump(), self.head.info.model_dump(), self.classes, self.size_px, self.mpp
        pooling = [self.slide_head.model_dump()] if self.slide_head else []
        return digest(described, digest_arrays(self._list_arrays(self.leakage)), *pooling)

    def save(self, path: PathLike) -> None:
        """Write the model, which is safe to share, and beside it the private file of its training ids, which is not."""
        leakage = self.leakage.separated()
        arrays = self._list_arrays(leakage)
        header = _ModelHeader(
            classes=self.classes,
            colours=self.colours,
            size_px=self.size_px,
            mpp=self.mpp,
            encoder=self.encoder.info,
            head=self.head.info,
            slide_head=self.slide_head,
            provenance=self.provenance,
            has_private_ids=bool(len(leakage.ids)) or leakage.ids_missing,
        )
        path, content = Path(path), digest_arrays(arrays)
        # The new ids wait under another name, so that a stop leaves whichever model is there with its own.
        facts, waiting = {"model": content, "ids_missing": leakage.ids_missing}, _waiting_file(path, content)
        if header.has_private_ids:
            PRIVATE_FORMAT.write(waiting, facts, {"ids": leakage.ids}, private=True)
        MODEL_FORMAT.write(path, header.model_dump(mode="json"), arrays)
        if header.has_private_ids:
            waiting.replace(private_file(path))
        for leftover in path.parent.glob(_waiting_file(path, "*").name):
            leftover.unlink(missing_ok=True)
        self.path = path.absolute()

    def _list_arrays(self, leakage: LeakageRecord) -> Arrays:
        """The weights under the names that the file gives them."""
        tensors = {re.sub(r"^ood\.", "novelty.", name): tensor for name, tensor in self.state_dict().items()}
        network = self.encoder.network
        if isinstance(network, TransformersNetwork):
            tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_NETWORK)}
            tensors |= {_NETWORK + name: tensor for name, tensor in network.list_published_weights().items()}
        return {**to_arrays(tensors), "seen": leakage.content}


def _check_images(images: Tensor) -> None:
    if not (isinstance(images, Tensor) and images.is_floating_point() and images.ndim == 4 and images.shape[1] == 3):
        raise InputError(
            "A Model takes a tensor of floats from 0 to 1, (batch, 3, side, side). Give others to `fewpatch.classify`."
        )
    if images.numel():
        check_unit_range("The images", *map(float, images.detach().aminmax()))


def to_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    """Tensors on any device as arrays that can be stored."""
    return {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in tensors.items()}


def private_file(model: Path) -> Path:
    """Where the ids of a model's training slides and patients are kept."""
    return model.with_name(f"{model.name}.private")


def _waiting_file(model: Path, content: str) -> Path:
    return model.with_name(f".ids-{digest(model.name)[:8]}-{content}.private")


def load_model(source: PathLike | Model, *, allow_encoder: bool = False) -> Model:
    """Open a model file. No connection is made, and no code in the file is run.

    Args:
        source: The file that `train` wrote. A Model is returned as it is.
        allow_encoder: Also accept what `pretrain` wrote, which has no classes.

    Returns:
        The model, on the CPU and ready to predict.

    Raises:
        InputError: The file is missing, damaged, not a model, or from a later fewpatch.

    Example:
        >>> fewpatch.load_model("model.safetensors").classes
        ('stroma', 'tumour')
    """
    if isinstance(source, Model):
        return source
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path}: no such file. Give the file that `fewpatch train` wrote.")
    values, arrays = MODEL_FORMAT.read(path)
    header = validate_settings(_ModelHeader, values, path)
    if not header.classes and not allow_encoder:
        raise InputError(f"{path}: an encoder, with no classes yet. Run `fewpatch train DATA --init {path}` first.")
    try:
        encoder = build_encoder(header.encoder)
        head = Head(header.head, encoder.width, len(header.classes))
        ood = OutOfDistribution(*(torch.tensor(arrays[f"novelty.{name}"]) for name in ("scale", "anchors", "limit")))
        token_head = None
        if "token_head.weight" in arrays:
            token_head = TokenHead(*(torch.tensor(arrays[f"token_head.{name}"]) for name in ("weight", "bias")))
        classes = dict(zip(header.classes, header.colours or class_colours(len(header.classes)), strict=True))
        leakage = _read_leakage(path, header, arrays)
        model = Model(encoder, head, token_head, classes, (header.size_px, header.mpp), ood, leakage, header.provenance)
        del arrays["seen"]
        model.load_state_dict({re.sub(r"^novelty\.", "ood.", name): torch.tensor(arrays[name]) for name in arrays})
    except (KeyError, RuntimeError, TypeError, ValueError):
        raise InputError(f"{path}: the file is damaged. Copy it again, or train again.") from None
    model.slide_head, model.path = header.slide_head, path.absolute()
    return model


def _read_leakage(path: Path, header: _ModelHeader, arrays: Arrays) -> LeakageRecord:
    if not header.has_private_ids:
        return LeakageRecord(arrays["seen"], mixed=header.version == 1)
    content = digest_arrays(arrays)
    for file in private_file(path.resolve()), _waiting_file(path.resolve(), content):
        with suppress(DamagedFile):
            facts, private = PRIVATE_FORMAT.read(file)
            if facts["model"] == content:
                return LeakageRecord(arrays["seen"], private["ids"], facts["ids_missing"])
    return LeakageRecord(arrays["seen"], ids_missing=True)

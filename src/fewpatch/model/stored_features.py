"""StoredFeatures: what a model has in place of an encoder, if it learned from feature files."""

from torch import Tensor, nn

from fewpatch.errors import InputError
from fewpatch.model.backbones import Backbone
from fewpatch.model.encoder import Encoder, EncoderInfo
from fewpatch.patches.patchset import PatchSet
from fewpatch.slides.feature_files import FeatureOrigin

ARCHITECTURE = "features"


class StoredFeatures(Encoder):
    """It has no network and no tokens. It only knows the `origin` of the features that the model can take."""

    def __init__(self, origin: FeatureOrigin) -> None:
        nn.Module.__init__(self)
        backbone = Backbone(architecture=ARCHITECTURE, arguments=origin.model_dump(), input_px=0, fixed_size=True)
        unused = {"mean": (0, 0, 0), "std": (1, 1, 1), "pools": (), "blocks": None, "turns": 1}
        self.info = EncoderInfo.model_validate({"name": str(origin), "licence": "", "backbone": backbone, **unused})
        self.network, self._keyed = nn.Identity(), None
        self.origin, self.width, self.token_side = origin, origin.width, 0

    def forward(self, images: Tensor, readout: Tensor | None = None) -> Tensor:
        raise InputError(f"The model learned from {self.origin}, so it cannot take pixels. Give slides and --features.")


def build_encoder(info: EncoderInfo) -> Encoder:
    """The encoder that a model file describes, with random weights."""
    if info.backbone.architecture == ARCHITECTURE:
        return StoredFeatures(FeatureOrigin.model_validate(info.backbone.arguments))
    return Encoder(info)


def check_has_features(encoder: Encoder, given: bool) -> None:
    """Refuse feature files for an encoder with a network, and their lack for one with none."""
    if isinstance(encoder, StoredFeatures) and not given:
        raise InputError(f"The model learned from {encoder.origin}, and has no encoder. Give those with --features.")
    if given and not isinstance(encoder, StoredFeatures):
        raise InputError(
            f"The model has its own encoder, {encoder.info.name}, so it cannot take feature files. "
            "Leave out --features, or train with them."
        )


def check_origin(encoder: Encoder, patches: PatchSet) -> None:
    """Refuse patches whose features are not those that the encoder stands for."""
    check_has_features(encoder, patches.origin is not None)
    if isinstance(encoder, StoredFeatures) and patches.origin != encoder.origin:
        raise InputError(
            f"{patches.name}: it has {patches.origin}, but the model learned from {encoder.origin}. "
            "Extract them in the same way, or train again."
        )

"""Named encoders that need more than their timm name."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fewpatch.model.transformers_network import TRANSFORMERS

Triple = tuple[float, float, float]
Pooling = Literal["mean", "token", "token-mean"]


@dataclass(frozen=True)
class Preset:
    """Where an encoder's weights are, on the Hugging Face hub or at a `path`, and how to build their network.

    `pools` gives its makers' embedding: the network's own output, unless they add the mean patch token.
    """

    repository: str
    architecture: str
    licence: str
    arguments: dict[str, Any] = field(default_factory=dict)
    mean: Triple = (0.485, 0.456, 0.406)
    std: Triple = (0.229, 0.224, 0.225)
    weights_file: str = "model.safetensors"
    input_px: int | None = None  # the only size that the network is meant for
    blocks: tuple[int, ...] | None = None  # where to pool, counted from 1, if not evenly over the whole depth
    token_um: float | None = None  # the tissue that a token should span, where that was measured
    pools: tuple[Pooling, ...] = ()
    path: Path | None = None


DEFAULT_BACKBONE = "dino-small"
PRESET_PX = 224  # every preset was trained at this size

# Kaiko and Lunit publish their weights outside the hub. These repositories are a third party's copies in timm's format.
_KAIKO: dict[str, Any] = {"licence": "Kaiko Non-Commercial Public License", "mean": (0.5,) * 3, "std": (0.5,) * 3}
_LUNIT: dict[str, Any] = {
    "licence": "Lunit Public License (non-commercial)",
    "mean": (0.70322989, 0.53606487, 0.66096631),
    "std": (0.21716536, 0.26081574, 0.20723464),
}
_BIOPTIMUS: dict[str, Any] = {"mean": (0.707223, 0.578729, 0.703617), "std": (0.211883, 0.230117, 0.177517)}
_GIGAPATH_LICENCE = "Apache-2.0, for research only"
_OWKIN_LICENCE = "Owkin non-commercial licence"
_VIRCHOW = {"embed_dim": 1280, "depth": 32, "num_heads": 16, "mlp_ratio": 5.3375}


def _small_vit(token_px: int, tag: str, maker: dict[str, Any]) -> Preset:
    architecture = f"vit_small_patch{token_px}_224"
    return Preset(f"1aurent/{architecture}.{tag}", architecture, input_px=PRESET_PX, **maker)


PRESETS = {
    # The last blocks specialise in everyday objects, and add cost but no accuracy on tissue.
    "dino-small": Preset(
        "timm/vit_small_patch16_224.dino", "vit_small_patch16_224", "Apache-2.0", blocks=(5, 7, 9), token_um=11.5
    ),
    "kaiko-small-16": _small_vit(16, "kaiko_ai_towards_large_pathology_fms", _KAIKO),
    "kaiko-small-8": _small_vit(8, "kaiko_ai_towards_large_pathology_fms", _KAIKO),
    "lunit-small-16": _small_vit(16, "lunit_dino", _LUNIT),
    "lunit-small-8": _small_vit(8, "lunit_dino", _LUNIT),
    "uni": Preset(
        "MahmoodLab/UNI",
        "vit_large_patch16_224",
        "CC-BY-NC-ND-4.0",
        {"init_values": 1e-5},  # without it, the network has no place for the LayerScale weights
        weights_file="pytorch_model.bin",
        input_px=PRESET_PX,
    ),
    # The makers of the rest pass classes for SwiGLU, which a model file cannot hold. timm's DINOv2 giants have those
    # built in, so they give the same networks from numbers alone.
    "uni2-h": Preset(
        "MahmoodLab/UNI2-h",
        "vit_giant_patch14_reg4_dinov2",
        "CC-BY-NC-ND-4.0",
        {"depth": 24, "reg_tokens": 8},
        weights_file="pytorch_model.bin",
        input_px=PRESET_PX,
    ),
    "virchow": Preset(
        "paige-ai/Virchow",
        "vit_giant_patch14_dinov2",
        "Apache-2.0",
        _VIRCHOW,
        pools=("token-mean",),
        weights_file="pytorch_model.bin",
        input_px=PRESET_PX,
    ),
    "virchow2": Preset(
        "paige-ai/Virchow2",
        "vit_giant_patch14_dinov2",
        "CC-BY-NC-ND-4.0",
        {**_VIRCHOW, "reg_tokens": 4},
        pools=("token-mean",),
        input_px=PRESET_PX,
    ),
    "h-optimus-0": Preset(
        "bioptimus/H-optimus-0",
        "vit_giant_patch14_reg4_dinov2",
        "Apache-2.0",
        weights_file="pytorch_model.bin",
        input_px=PRESET_PX,
        **_BIOPTIMUS,
    ),
    "h0-mini": Preset(
        "bioptimus/H0-mini",
        "vit_giant_patch14_reg4_dinov2",
        "CC-BY-NC-ND-4.0",
        {"embed_dim": 768, "depth": 12, "num_heads": 12},
        input_px=PRESET_PX,
        **_BIOPTIMUS,
    ),
    "gigapath": Preset(
        "prov-gigapath/prov-gigapath",
        "vit_giant_patch14_dinov2",
        _GIGAPATH_LICENCE,
        {"patch_size": 16},
        weights_file="pytorch_model.bin",
        input_px=PRESET_PX,
    ),
    "gigapath-flash": Preset(
        "prov-gigapath/prov-gigapath-flash",
        "vit_giant_patch14_dinov2",
        _GIGAPATH_LICENCE,
        {"patch_size": 16, "embed_dim": 384, "depth": 12, "num_heads": 6},
        weights_file="pytorch_model.bin",
        input_px=PRESET_PX,
    ),
    # These take their arguments from their repositories' config.json.
    "phikon": Preset("owkin/phikon", TRANSFORMERS, _OWKIN_LICENCE, input_px=PRESET_PX),
    "phikon-v2": Preset("owkin/phikon-v2", TRANSFORMERS, _OWKIN_LICENCE, input_px=PRESET_PX),
    "midnight": Preset(
        "kaiko-ai/midnight",
        TRANSFORMERS,
        "MIT",
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
        pools=("token-mean",),
        input_px=PRESET_PX,
    ),
}

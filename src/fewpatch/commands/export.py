"""`fewpatch export`: a model as ONNX, as a WSInfer package or for timm, checked against the model before it is kept."""

import copy
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from fewpatch.errors import InputError
from fewpatch.exporters.checks import CHECKED_PATCHES, Target, check_export
from fewpatch.exporters.timm_layout import write_timm
from fewpatch.exporters.traced import write_onnx, write_wsinfer
from fewpatch.model.model import Model, load_model
from fewpatch.model.stored_features import StoredFeatures
from fewpatch.storage.files import PathLike, atomic
from fewpatch.storage.outputs import output_folder, replacing

# Each writes its files in a folder, and returns a function that runs them as the other tool would.
_WRITERS: dict[str, Callable[[Model, Path], Callable[[Tensor], Tensor]]] = {
    "onnx": write_onnx,
    "wsinfer": write_wsinfer,
    "timm": write_timm,
}


@dataclass(frozen=True)
class Exported:
    """`difference` is the largest from fewpatch's float32 probabilities, or relative to an encoder's features."""

    folder: Path
    to: Target
    files: tuple[str, ...]
    difference: float
    licence: str

    def summary(self) -> str:
        use = {
            "onnx": "Give it `images`: float32 RGB in 0..1, (batch, 3, side, side). Its metadata names the classes.",
            "wsinfer": "In that folder: wsinfer run -i SLIDES -o RESULTS -c config.json -p torchscript_model.pt",
            "timm": "classify.py shows how to prepare the pixels and pool the network's outputs.",
        }
        lines = [
            f"Wrote {', '.join(self.files)} in {self.folder}.",
            f"On {CHECKED_PATCHES} generated patches it differs from fewpatch by at most {self.difference:.0e}.",
            use[self.to],
        ]
        if self.licence:
            lines.append(f"It holds the backbone's weights (licence: {self.licence}).")
        return "\n".join(lines)


def export(model: PathLike | Model, out: PathLike, *, to: Target) -> Exported:
    """Write a model for another tool, after checking that it gives the same results there.

    Args:
        model: The file that `train` wrote, or a Model. For timm it may also be an encoder from `pretrain`.
        out: The folder to write in.
        to: "onnx", "wsinfer" or "timm".

    Returns:
        The files written, and how far their results are from fewpatch's.

    Raises:
        FewpatchError: The other tool cannot express this model, or gives other results.

    Example:
        >>> fewpatch.export("model.safetensors", "exported", to="onnx").files
        ('model.onnx',)
    """
    if to not in _WRITERS:
        raise InputError(f"--to {to}: unknown. Choose from {', '.join(_WRITERS)}.")
    name = "The model" if isinstance(model, Model) else model
    model = copy.deepcopy(load_model(model, allow_encoder=True)).cpu().eval()
    if isinstance(model.encoder, StoredFeatures):
        raise InputError(f"{name}: it has no encoder to export, as it was trained with --features. Train without.")
    if not model.classes and to != "timm":
        raise InputError(f"{name}: an encoder, with no classes yet. Use --to timm, or train a model from it first.")
    if model.mpp is None and to == "wsinfer":
        raise InputError(f"{name}: WSInfer needs the patches' µm/px, which is not recorded. Train again with --mpp.")
    command = f"export --to {to}"
    with output_folder(out, command, ()):
        pass  # a folder that cannot be written is refused before the work
    with tempfile.TemporaryDirectory() as temporary:
        difference = check_export(model, _WRITERS[to](model, Path(temporary)), to)
        files = tuple(sorted(path.name for path in Path(temporary).iterdir()))
        with output_folder(out, command, files) as folder, replacing(folder, files) as staging:
            for file in files:
                with atomic(staging / file) as partial:
                    shutil.copyfile(Path(temporary, file), partial)
    return Exported(folder, to, files, difference, model.encoder.info.licence)

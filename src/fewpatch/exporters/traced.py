"""The exports that record the model's operations: ONNX, and WSInfer's TorchScript. All use of `torch.jit` is here."""

import json
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from fewpatch.errors import FewpatchError
from fewpatch.model.encoder import resampling_matrix
from fewpatch.model.model import Model
from fewpatch.storage.files import write_json

ONNX_OPSET = 17
MAX_ONNX_BYTES = 1_900_000_000  # the format's limit is 2 GiB; past this the weights get a file of their own
TRACED_BATCH = 2


class _Logits(nn.Module):
    """The model with its resizing matrix as a buffer: a trace would pin a constant to the CPU."""

    matrix: Tensor | None

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.encoder, self.head = model.encoder, model.head
        sides = model.size_px, model.encoder.input_px
        self.register_buffer("matrix", None if sides[0] == sides[1] else torch.tensor(resampling_matrix(*sides)))

    def forward(self, images: Tensor) -> Tensor:
        if self.matrix is not None:
            images = self.matrix @ images @ self.matrix.T
        logits: Tensor = self.head(self.encoder(images))
        return logits


def write_onnx(model: Model, folder: Path) -> Callable[[Tensor], Tensor]:
    """Write model.onnx, and return the function that runs it."""
    import onnx
    import onnxruntime

    with _tracing(model) as example, tempfile.TemporaryDirectory() as temporary:
        traced = str(Path(temporary, "model.onnx"))
        torch.onnx.export(
            nn.Sequential(_Logits(model), nn.Softmax(1)).eval(),
            (example,),
            traced,
            input_names=["images"],
            output_names=["probabilities"],
            dynamic_axes={"images": {0: "batch"}, "probabilities": {0: "batch"}},
            opset_version=ONNX_OPSET,
            dynamo=False,
        )
        large = sum(path.stat().st_size for path in Path(temporary).iterdir()) > MAX_ONNX_BYTES
        graph = onnx.load(traced)
    described = {"classes": model.classes, "size_px": model.size_px, "mpp": model.mpp}
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in described.items()})
    onnx.save(graph, str(folder / "model.onnx"), save_as_external_data=large, location="model.onnx.data")
    session = onnxruntime.InferenceSession(str(folder / "model.onnx"), providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def write_wsinfer(model: Model, folder: Path) -> Callable[[Tensor], Tensor]:
    """Write a WSInfer package, and return the function that runs it."""
    config = {
        "spec_version": "1.0",
        "architecture": model.encoder.info.backbone.architecture,
        "num_classes": len(model.classes),
        "class_names": model.classes,
        "patch_size_pixels": model.size_px,
        "spacing_um_px": model.mpp,
        "transform": [{"name": "Resize", "arguments": {"size": model.size_px}}, {"name": "ToTensor"}],
    }
    write_json(folder / "config.json", config)
    path = folder / "torchscript_model.pt"
    with _tracing(model) as example, tempfile.TemporaryFile() as traced:
        torch.jit.save(torch.jit.trace(_Logits(model).eval(), example, check_trace=False), traced)
        with zipfile.ZipFile(traced) as source, zipfile.ZipFile(path, "w") as target:
            for name in source.namelist():
                if not name.endswith(".debug_pkl"):  # these hold the path of every source file on this machine
                    with source.open(name) as read, target.open(name, "w") as write:
                        shutil.copyfileobj(read, write)
        written = torch.jit.load(path)  # the file made just now, never a user's
    return lambda images: written(images).softmax(1)


@contextmanager
def _tracing(model: Model) -> Iterator[Tensor]:
    """Yield an example input. The tracer's warnings are dropped, since the result is checked by running it."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        try:
            yield torch.zeros(TRACED_BATCH, 3, model.size_px, model.size_px)
        except torch.onnx.OnnxExporterError as error:
            cause = str(error).splitlines()[0]
            raise FewpatchError(f"ONNX cannot express {model.encoder.info.name} ({cause}). Try another --to.") from None

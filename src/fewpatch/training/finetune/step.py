"""One optimisation step: augment, forward, loss, backward, update. On CUDA it is replayed as one graph."""

from collections.abc import Callable

import torch
from timm.layers import Attention, convert_sync_batchnorm
from torch import Tensor, nn

from fewpatch.console import log
from fewpatch.inference.devices import has_bf16
from fewpatch.model.encoder import Encoder
from fewpatch.model.head import Head
from fewpatch.model.pixels import choose_layout
from fewpatch.training.finetune import ranks
from fewpatch.training.finetune.augment import Augment
from fewpatch.training.finetune.batches import Batch
from fewpatch.training.finetune.objectives import compute_loss
from fewpatch.training.recipe import Augmentation, Loop

WARM_UP_STEPS = 3  # cuDNN and the optimiser allocate in their first steps, which a graph must not record
COMPILE_FROM_IMAGES = 2_000_000  # compiling takes most of a minute, so only a run of several minutes repays it
# Below this a CNN's maps can shrink to one pixel before a strided convolution, whose bfloat16 gradient oneDNN then
# leaves partly unwritten.
MIN_CPU_BF16_PX = 32


class Network(nn.Module):
    """What the loop trains: an encoder under a head, on crops of `size_px`. It becomes a Model once it is finished."""

    def __init__(self, encoder: Encoder, head: Head, size_px: int) -> None:
        super().__init__()
        self.encoder, self.head, self.size_px = encoder, head, size_px


class _Loss(nn.Module):
    def __init__(self, network: Network, loop: Loop, augment: Augment, device: torch.device) -> None:
        super().__init__()
        self.encoder, self.head, self.augment, self.loop = network.encoder, network.head, augment, loop
        is_tiny = device.type == "cpu" and network.encoder.input_px < MIN_CPU_BF16_PX
        self.bf16 = loop.precision == "auto" and has_bf16(device) and not is_tiny

    def forward(self, pixels: Tensor, parameters: Tensor, targets: Tensor) -> Tensor:
        images = self.augment(pixels, parameters)
        if self.bf16:
            with torch.autocast(images.device.type, torch.bfloat16, cache_enabled=False):
                features = self.encoder(images)
        else:
            features = self.encoder(images)
        return compute_loss(self.loop, self.head(features), targets)


class Step:
    """Call with a batch and a learning rate. `loss_sum` gathers the losses on the device, so no step waits for it."""

    def __init__(self, network: Network, loop: Loop, settings: Augmentation, device: torch.device, images: int) -> None:
        self.device = device
        cuda = device.type == "cuda"
        augment = Augment(settings, network.size_px, network.encoder.input_px)
        loss = _Loss(network, loop, augment, device).to(device)
        network.encoder.network.to(memory_format=choose_layout(device))
        if device.type == "cpu" and has_bf16(device):
            for module in network.modules():
                if isinstance(module, Attention):
                    module.fused_attn = False  # its bfloat16 gradient is several times slower than two plain products
        weights = list(network.encoder.parameters())
        for index, weight in enumerate(weights):
            weight.requires_grad_(index >= loop.frozen_share * len(weights))
        self.rate = torch.zeros((), device=device if cuda else "cpu")
        self.optimiser = torch.optim.Adam(
            [parameter for parameter in loss.parameters() if parameter.requires_grad],
            lr=self.rate if cuda else 0.0,
            weight_decay=loop.weight_decay,
            fused=True,
            capturable=cuda,
        )
        self.loss = _speed_up(loss, device, images)
        self.loss_sum = torch.zeros((), device=device)
        self._graphed = cuda and ranks.world() == 1
        self._graph: tuple[torch.cuda.CUDAGraph, Batch] | None = None
        self._calls = 0

    def __call__(self, batch: Batch, rate: float) -> None:
        if self.device.type == "cuda":
            self.rate.fill_(rate)
        else:
            self.optimiser.param_groups[0]["lr"] = rate
        self._calls += 1
        if not self._graphed:
            self._run(batch)
            return
        with torch.cuda.device(self.device):
            if self._calls <= WARM_UP_STEPS:
                self._warm_up(batch)
            else:
                self._replay(batch)

    def _run(self, batch: Batch) -> None:
        loss = self.loss(*batch)
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.loss_sum += loss.detach()

    def _warm_up(self, batch: Batch) -> None:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self._run(batch)
        torch.cuda.current_stream().wait_stream(side)

    def _replay(self, batch: Batch) -> None:
        if self._graph is None:
            graph, inputs = torch.cuda.CUDAGraph(), Batch(*(tensor.clone() for tensor in batch))
            # Errors are checked in this thread alone, since the threads that read batches go on meanwhile.
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self._run(inputs)
            self._graph = graph, inputs
        graph, inputs = self._graph
        for fixed, new in zip(inputs, batch, strict=True):
            fixed.copy_(new)
        graph.replay()


def _speed_up(loss: nn.Module, device: torch.device, images: int) -> Callable[..., Tensor]:
    """The loss shared among the ranks, if there are several, or else compiled, if the run will repay it."""
    cuda = device.type == "cuda"
    if ranks.world() > 1:
        if cuda:  # so that batch norm sees the global batch; torch has this for GPUs only
            convert_sync_batchnorm(loss)  # torch's own drops the activations that timm keeps in its norm layers
        # Blocks past the last pooled one get no gradient, which a static graph allows for.
        # torch.compile is known to fail over one (pytorch#93672).
        return nn.parallel.DistributedDataParallel(loss, static_graph=True)
    if cuda and images >= COMPILE_FROM_IMAGES and _can_compile(device):
        return torch.compile(loss, dynamic=False)
    return loss


def _can_compile(device: torch.device) -> bool:
    """Compiling needs a C compiler, Python's headers and a recent GPU. The one sure test is to try."""
    try:
        torch.compile(lambda values: values.sin() + 1, fullgraph=True)(torch.ones(8, device=device))
    except Exception:
        log.info("torch.compile does not work on this machine, so training goes on without it.")
        return False
    return True

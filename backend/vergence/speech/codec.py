"""The generator half of VITA's codec, a HiFi-GAN: codes in, samples out."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.loading.weights import Reader, Source

_CHUNK, _CONTEXT = 40, 10  # codes; a sample depends on no code beyond the context, so chunks join without a seam
_CODE_WIDTH, _VOICE_WIDTH, _EDGE_KERNEL, _SLOPE = 512, 128, 7, 0.1
_CODEBOOK = "quantizer.quantizer_modules.0.embedding.weight"


@dataclass(frozen=True)
class CodecSpec:
    rate: int
    codes: int
    channels: int  # halved by each upsampling
    upsamplings: tuple[tuple[int, int], ...]  # the factor, and the kernel's size
    residuals: tuple[tuple[int, tuple[int, ...]], ...]  # the kernel's size, and its dilations
    voice: tuple[int, ...]  # a row in each of the voice's codebooks

    @property
    def samples_per_code(self) -> int:
        return math.prod(factor for factor, _ in self.upsamplings)

    @property
    def parameters(self) -> int:
        return self.codes * _CODE_WIDTH + sum(math.prod(shape) + max(shape) for shape in self.convolutions().values())

    @property
    def working_bytes(self) -> int:
        """The last stage is the largest. A convolution may unfold its input, to a copy for each of its taps."""
        stage = (_CHUNK + 2 * _CONTEXT) * self.samples_per_code * (self.channels >> len(self.upsamplings))
        return 4 * stage * (8 + max(kernel for kernel, _ in self.residuals))

    def convolutions(self) -> dict[str, tuple[int, int, int]]:
        channels = self.channels
        shapes = {"conv_pre": (channels, _CODE_WIDTH, _EDGE_KERNEL)}
        for stage, (_, kernel) in enumerate(self.upsamplings):
            shapes[f"ups.{stage}"] = (channels, channels := channels // 2, kernel)
            for block, (kernel, dilations) in enumerate(self.residuals, stage * len(self.residuals)):
                for name in (f"resblocks.{block}.convs{half}.{at}" for half in "12" for at in range(len(dilations))):
                    shapes[name] = (channels, channels, kernel)
        return shapes | {"conv_post": (1, channels, _EDGE_KERNEL)}


class Codec:
    def __init__(self, spec: CodecSpec, read: Reader, device: torch.device) -> None:
        def tensor(name: str, *shape: int) -> Tensor:
            return read(Source(name, shape)).to(device, torch.float32)

        self.spec, self._codebook = spec, tensor(_CODEBOOK, spec.codes, _CODE_WIDTH)
        books, width = "quantizer.quantizer_modules_globaltokens", _VOICE_WIDTH // len(spec.voice)
        rows = [tensor(f"{books}.{at}.embedding.weight", spec.codes, width)[row] for at, row in enumerate(spec.voice)]
        self._voice = torch.cat(rows)[:, None]
        self._layers: dict[str, tuple[Tensor, Tensor]] = {}
        for name, shape in spec.convolutions().items():  # each kernel is stored as lengths and directions
            lengths = tensor(f"generator.{name}.weight_g", shape[0], 1, 1)
            directions = F.normalize(tensor(f"generator.{name}.weight_v", *shape).flatten(1)).view(shape)
            bias = tensor(f"generator.{name}.bias", shape[1] if name.startswith("ups") else shape[0])
            self._layers[name] = (lengths * directions, bias)

    def stream(self, codes: Iterable[int]) -> Iterator[Tensor]:
        """The samples of `samples(codes)`, in pieces, as soon as the codes allow."""
        step, window, done = self.spec.samples_per_code, list[int](), 0
        for code in codes:
            window.append(code)
            if len(window) == done + _CHUNK + _CONTEXT:
                yield self.samples(window)[done * step : -_CONTEXT * step]
                window, done = window[-2 * _CONTEXT :], _CONTEXT
        if window:
            yield self.samples(window)[done * step :]

    def samples(self, codes: list[int]) -> Tensor:
        """Between -1 and 1."""
        spec = self.spec
        x = self._convolve("conv_pre", self._codebook[codes].T)
        for stage, (factor, _) in enumerate(spec.upsamplings):
            x = self._upsample(f"ups.{stage}", F.leaky_relu(x, _SLOPE), factor)
            total = torch.zeros_like(x)
            for block, (_, dilations) in enumerate(spec.residuals, stage * len(spec.residuals)):
                total += self._residual(f"resblocks.{block}", x, dilations)
            x = total / len(spec.residuals)
            if len(x) == len(self._voice):
                x += self._voice
        return self._convolve("conv_post", F.leaky_relu(x, _SLOPE))[0].tanh()

    def _residual(self, name: str, x: Tensor, dilations: tuple[int, ...]) -> Tensor:
        for at, dilation in enumerate(dilations):
            y = self._convolve(f"{name}.convs1.{at}", F.leaky_relu(x, _SLOPE), dilation)
            x = x + self._convolve(f"{name}.convs2.{at}", F.leaky_relu(y, _SLOPE))
        return x

    def _convolve(self, name: str, x: Tensor, dilation: int = 1) -> Tensor:
        weight, bias = self._layers[name]
        return F.conv1d(x, weight, bias, padding=dilation * (weight.shape[2] // 2), dilation=dilation)

    def _upsample(self, name: str, x: Tensor, factor: int) -> Tensor:
        """A transposed convolution. cuDNN's may sum in any order, and a seed should give the same sound each time."""
        weight, bias = self._layers[name]
        kernel, length = weight.shape[2], x.shape[1] * factor
        spread = F.fold(weight.flatten(1).T @ x, (1, length + kernel - factor), (1, kernel), stride=(1, factor))
        return spread[:, 0].narrow(1, (kernel - factor) // 2, length) + bias[:, None]

"""Linear, the activations, softmax and dropout: the modules of `torch.nn`, with another `forward`."""

from __future__ import annotations

import torch
from torch import Tensor

from tritonops.autograd import activations
from tritonops.autograd.matmuls import linear
from tritonops.autograd.normalization import log_softmax, softmax
from tritonops.autograd.randomness import dropout


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` that runs :func:`tritonops.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Dropout(torch.nn.Dropout):
    """A `torch.nn.Dropout` that runs :func:`tritonops.dropout`."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)


class Softmax(torch.nn.Softmax):
    """A `torch.nn.Softmax` that runs :func:`tritonops.softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim, _stacklevel=6)


class LogSoftmax(torch.nn.LogSoftmax):
    """A `torch.nn.LogSoftmax` that runs :func:`tritonops.log_softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.dim, _stacklevel=6)


class PReLU(torch.nn.PReLU):
    """A `torch.nn.PReLU` that runs :func:`tritonops.prelu`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.prelu(input, self.weight)


class ReLU(torch.nn.ReLU):
    """A `torch.nn.ReLU` that runs :func:`tritonops.relu`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.relu(input, self.inplace)


class ReLU6(torch.nn.ReLU6):
    """A `torch.nn.ReLU6` that runs :func:`tritonops.relu6`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.relu6(input, self.inplace)


class LeakyReLU(torch.nn.LeakyReLU):
    """A `torch.nn.LeakyReLU` that runs :func:`tritonops.leaky_relu`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.leaky_relu(input, self.negative_slope, self.inplace)


class SiLU(torch.nn.SiLU):
    """A `torch.nn.SiLU` that runs :func:`tritonops.silu`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.silu(input, self.inplace)


class Hardswish(torch.nn.Hardswish):
    """A `torch.nn.Hardswish` that runs :func:`tritonops.hardswish`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.hardswish(input, self.inplace)


class GELU(torch.nn.GELU):
    """A `torch.nn.GELU` that runs :func:`tritonops.gelu`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.gelu(input, self.approximate)


class Sigmoid(torch.nn.Sigmoid):
    """A `torch.nn.Sigmoid` that runs :func:`tritonops.sigmoid`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.sigmoid(input)


class Tanh(torch.nn.Tanh):
    """A `torch.nn.Tanh` that runs :func:`tritonops.tanh`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.tanh(input)

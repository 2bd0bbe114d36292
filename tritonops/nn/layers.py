"""Linear, the activations, softmax and dropout: the modules of `torch.nn`, with another `forward`."""

from __future__ import annotations

import torch
from torch import Tensor

from tritonops.autograd import activations
from tritonops.autograd.matmuls import linear
from tritonops.autograd.normalization import log_softmax, softmax
from tritonops.autograd.randomness import dropout


class Linear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Dropout(torch.nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)


class Softmax(torch.nn.Softmax):
    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim, _stacklevel=6)


class LogSoftmax(torch.nn.LogSoftmax):
    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.dim, _stacklevel=6)


class PReLU(torch.nn.PReLU):
    def forward(self, input: Tensor) -> Tensor:
        return activations.prelu(input, self.weight)


class ReLU(torch.nn.ReLU):
    def forward(self, input: Tensor) -> Tensor:
        return activations.relu(input, self.inplace)


class ReLU6(torch.nn.ReLU6):
    def forward(self, input: Tensor) -> Tensor:
        return activations.relu6(input, self.inplace)


class LeakyReLU(torch.nn.LeakyReLU):
    def forward(self, input: Tensor) -> Tensor:
        return activations.leaky_relu(input, self.negative_slope, self.inplace)


class SiLU(torch.nn.SiLU):
    def forward(self, input: Tensor) -> Tensor:
        return activations.silu(input, self.inplace)


class Hardswish(torch.nn.Hardswish):
    def forward(self, input: Tensor) -> Tensor:
        return activations.hardswish(input, self.inplace)


class GELU(torch.nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        return activations.gelu(input, self.approximate)


class Sigmoid(torch.nn.Sigmoid):
    def forward(self, input: Tensor) -> Tensor:
        return activations.sigmoid(input)


class Tanh(torch.nn.Tanh):
    def forward(self, input: Tensor) -> Tensor:
        return activations.tanh(input)

"""The ops as torch.autograd.Function classes."""

from tritonops.autograd.batch_normalization import *  # noqa: F403
from tritonops.autograd.convolution import *  # noqa: F403
from tritonops.autograd.elementwise import *  # noqa: F403
from tritonops.autograd.fused import *  # noqa: F403
from tritonops.autograd.matmuls import *  # noqa: F403
from tritonops.autograd.normalization import *  # noqa: F403
from tritonops.autograd.pooling import *  # noqa: F403
from tritonops.autograd.randomness import *  # noqa: F403
from tritonops.autograd.shapes import *  # noqa: F403

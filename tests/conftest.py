import os

# Each test process gets one core; numpy reads this when it is first imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

# A GPU's results are compared with float64 too. Tests of TF32 turn it on themselves.
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)

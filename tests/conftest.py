import os
import zlib

# Each test process gets one core; numpy reads this when it is first imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

# A GPU's results are compared with float64 too. Tests of TF32 turn it on themselves.
torch.backends.cudnn.allow_tf32 = False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        sampled = item.get_closest_marker("sampled")
        if sampled and zlib.crc32(item.name.encode()) % sampled.kwargs["one_in"]:
            item.add_marker(pytest.mark.exhaustive)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _memory_returned():
    """Or each worker would keep the most GPU memory that any of its tests has needed."""
    yield
    torch.cuda.empty_cache()

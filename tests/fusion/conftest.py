import pytest

from tritonops.fusion import optimized


@pytest.fixture(autouse=True)
def _graphs_on_the_cpu_too(monkeypatch):
    """Outside `interpret`, an optimized model on a CPU runs as it is, and a test would compare PyTorch with itself."""
    monkeypatch.setattr(optimized, "has_use_for_kernels", lambda *call: True)

from tests.fusion.conftest import _graphs_on_the_cpu_too  # noqa: F401

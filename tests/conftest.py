import os
import shutil
import tempfile

import pytest

pytest.register_assert_rewrite("harness")


def pytest_configure(config):
    # Many tests compile the same few programs. Workers and child processes inherit this cache.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="plainrl-jax-")
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Workers share a GPU, if there is one.
    # The networks here are tiny, so compiling costs more than running, and a second thread only gets in the way.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_multi_thread_eigen=false")
    os.environ["WANDB_MODE"] = "offline"
    os.environ["WANDB_ERROR_REPORTING"] = "false"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

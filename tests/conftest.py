import os
import signal
import sysconfig
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from benchmarks.check import superlink
from fedthorn.core.offline import offline_environment

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Set what Flower, Ray and PyTorch read as they load, before any test module imports them."""
    stack = ExitStack()
    os.environ.update(stack.enter_context(offline_environment()))
    # Tests run side by side, and their small tensors gain nothing from threads.
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    os.environ.update(RAY_worker_niceness="0")  # or the other tests would starve Ray's workers
    os.environ["PATH"] = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
    config.add_cleanup(stack.close)
    # A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def gpu():
    """The name of the device."""
    import torch  # only now, for the reason above

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture(scope="session")
def data_dir():
    folder = os.environ.get("FEDTHORN_DATA_DIR")
    if not folder:
        pytest.skip("needs real data: set FEDTHORN_DATA_DIR (see docs/tasks.md)")
    return Path(folder)


@pytest.fixture(scope="module")
def flwr_environment(tmp_path_factory):
    """A SuperLink of the tests' own, on loopback, which `flwr run` takes for its local one."""
    environment = dict(os.environ)
    with superlink(tmp_path_factory.mktemp("flwr"), environment):
        yield environment

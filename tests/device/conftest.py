"""The body of each test in this folder runs in a second process, which has simulated GPUs.

Its arguments are pickled, so it can take paths and parameters, but no live fixtures.
"""

import os
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.device import simulator, worker
from tests.families.conftest import data_folder, name  # noqa: F401
from tests.processes import server


@pytest.fixture(scope="session", autouse=True)
def _worker():
    if not simulator.COMPILER:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("The simulated GPU needs a C++ compiler, and neither $CXX nor c++ is one.")
    with ProcessPoolExecutor(1, server) as pool:
        pool.submit(worker.start).result()
        yield pool


def pytest_pyfunc_call(pyfuncitem):
    given = pyfuncitem.funcargs
    arguments = {key: given[key] for key in pyfuncitem._fixtureinfo.argnames}
    call = worker.run, pyfuncitem.obj, arguments, os.getcwd(), warnings.filters  # noqa: PTH109
    given["_worker"].submit(*call).result()
    return True

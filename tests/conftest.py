import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from foveal.checkpoint import Checkpoint
from support import checkpoints

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# A shell starts a background job with SIGINT ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """For `make test`'s workers: tests that share servers stay together, and the longest groups start first."""

    def group(item):
        folder = item.path.parent.name
        return folder if folder in ("faults", "security", "telemetry", "playground") else item.path.stem

    if os.environ.get("PYTEST_XDIST_WORKER"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(group(item)))
        items.sort(key=lambda item: group(item) not in ("test_parity", "faults", "test_launcher", "test_grpc"))


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache_dir(tmp_path_factory):
    """XDG_CACHE_HOME would move the hub's cache as well."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOVEAL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _priority_is_left_alone():
    """Servers inherit it, and one with real-time priority starves its own threads."""
    policy = getattr(os, "sched_getscheduler", int)
    before = policy(0)
    yield
    assert policy(0) == before


@pytest.fixture(scope="session")
def smolvlm():
    return Checkpoint.find(checkpoints.SMOLVLM)


@pytest.fixture(scope="session")
def smollm():
    return Checkpoint.find(checkpoints.SMOLLM)


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory, smolvlm):
    return checkpoints.tiny_smolvlm(tmp_path_factory.mktemp("tiny-vlm"), smolvlm)


@pytest.fixture(scope="session")
def tiny_stack(tiny_vlm):
    from support.stack import Stack  # Not above, so that `make gpu-check` runs without gRPC or Redis.

    with Stack(tiny_vlm.folder) as stack:
        yield stack
        assert "Traceback" not in stack.stderr


@pytest.fixture(scope="session")
def keyed_gateway(tiny_stack):
    from support.gateway import Gateway

    with Gateway(tiny_stack, "--api-key", "sesame") as gateway:
        yield gateway


@pytest.fixture
def redis_server(tmp_path):
    from support.redis_server import RedisServer

    with RedisServer(tmp_path) as server:
        yield server

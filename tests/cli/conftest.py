import pytest

from foveal.cli import files
from support.batch_runs import batch, folder  # noqa: F401
from support.commands import foveal, scripted  # noqa: F401


@pytest.fixture(autouse=True)
def pdf_reader():
    """A command's PDF reader ends with its process, which here is pytest's. Other tests count its children."""
    yield
    files._READER.close()

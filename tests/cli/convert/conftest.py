import pytest

from support.ocr_server import OcrServer


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("foveal.cli.sender._PAUSE", 0.01)
    with OcrServer() as server:
        yield server


@pytest.fixture
def convert(foveal, server, tmp_path, monkeypatch):
    """Runs the command in a folder of its own, with `out` as the output."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: foveal("convert", "-o", "out", "--url", server.url, *arguments)

"""The cache is where the first release kept it."""

import sys
from pathlib import Path

import platformdirs
import platformdirs.windows
import pytest

from quant.utils.files import cache_folder


@pytest.fixture(autouse=True)
def no_chosen_cache(monkeypatch):
    monkeypatch.delenv("QUANT_CACHE_DIR")


@pytest.mark.skipif(sys.platform != "linux", reason="asks the system's own platformdirs")
def test_the_cache_on_linux(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "quant"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == Path.home() / ".cache" / "quant"


def test_the_cache_on_macos_ignores_xdg(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == Path.home() / "Library" / "Caches" / "quant"


def test_the_cache_on_windows(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(platformdirs, "PlatformDirs", platformdirs.windows.Windows)
    monkeypatch.setattr(platformdirs.windows, "get_win_folder", lambda _: str(tmp_path))
    assert cache_folder() == tmp_path / "quant"

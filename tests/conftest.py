from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from scmlang.cli import invoke

ROOT = Path(__file__).parent.parent

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capfd, monkeypatch):
    """Runs a command in this process, from the project's root."""
    monkeypatch.chdir(ROOT)

    def run(*args):
        status = invoke([str(arg) for arg in args])
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture
def write(tmp_path):
    def make(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return make


@pytest.fixture(scope="session")
def public_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data is not beside this checkout")
    return folder

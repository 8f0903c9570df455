import sys
from pathlib import Path

import pytest
import torch

FIXTURES = Path(__file__).parent / "fixtures"
ON_STAND_IN = "stand_in_gpu" in sys.modules


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("real_gpu") and ON_STAND_IN:
        pytest.skip("the stand-in card cannot show this")
    if item.get_closest_marker("stand_in") and not ON_STAND_IN:
        pytest.skip("needs the stand-in card")


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers():
    """Tests of traces and of energy need the card to themselves."""
    return 0 if torch.cuda.is_available() and not ON_STAND_IN else None


@pytest.fixture(scope="session")
def fixtures():
    return FIXTURES


@pytest.fixture(scope="session", autouse=True)
def user_data(tmp_path_factory):
    """No test reads or teaches the user's own knowledge base, not even in a wider fixture."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("user-data")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_compile_estimate():
    """It would take seconds in every run. Its own tests turn it on."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELPRO_ESTIMATE_COMPILE", "0")
        yield


@pytest.fixture(autouse=True)
def fresh_user_data(tmp_path_factory, monkeypatch):
    """And none depends on what another's run learnt."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("user-data")))

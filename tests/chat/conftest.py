import pytest

from tests.chat.families import SAMPLES, family

_VARIANTS = {name: (name, True) for name in SAMPLES} | {
    f"{name} as text": (name, False) for name in ("qwen", "qwen3.5")
}


@pytest.fixture(scope="session", params=_VARIANTS)
def each(request):
    """Every format, and two on a vocabulary that lacks their markers."""
    return family(*_VARIANTS[request.param])


@pytest.fixture(scope="session")
def qwen():
    return family("qwen", True)

import pytest

from support.forks import forked_ranks  # noqa: F401


@pytest.fixture(scope="module", autouse=True)
def patient_reference():
    """Its process takes seconds to start, so it is kept however long other tests take in between."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vergence.comparison.reference_process._IDLE_SECONDS", 3600)
        yield

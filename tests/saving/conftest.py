import pytest


@pytest.fixture(scope="module")
def project(programs):
    return programs

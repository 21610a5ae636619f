import pytest


@pytest.fixture
def project(tmp_path):
    from tests.support.eole_project import EoleProject

    return EoleProject(tmp_path)

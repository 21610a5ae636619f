from pkgutil import resolve_name

import pytest

_PROJECTS = {
    "opennmt": "tests.support.project:Project",
    "eole": "tests.support.eole_project:EoleProject",
}


@pytest.fixture(params=list(_PROJECTS))
def project(request, tmp_path):
    return resolve_name(_PROJECTS[request.param])(tmp_path)

import pytest

from tests.support.browser import chromium, firefox


@pytest.fixture(scope="package")
def in_chromium():
    with chromium() as page:
        yield page


@pytest.fixture(scope="package")
def in_firefox():
    with firefox() as page:
        yield page


@pytest.fixture
def page(request):
    return request.getfixturevalue(f"in_{getattr(request, 'param', 'chromium')}")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("also_in_firefox"):
        browsers = ["chromium", pytest.param("firefox", marks=pytest.mark.slow)]
        metafunc.parametrize("page", browsers, indirect=True)

import pytest

from tests.support.browser import chromium


@pytest.fixture(scope="package")
def page():
    with chromium() as page:
        yield page

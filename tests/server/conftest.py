import pytest
from server.scripted import scripted_bundle
from server.serving import serving


@pytest.fixture(scope="session")
def script_bundle(tmp_path_factory):
    return scripted_bundle(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def server(bundles):
    with serving(bundles("int4"), "--max-body", "200000") as running:
        yield running


@pytest.fixture(scope="module")
def scripted(script_bundle):
    with serving(script_bundle, "--threads", "1") as running:
        yield running

import functools

import pytest

import foretree
from steering import export_chatter


@pytest.fixture(scope="session")
def chatters(tmp_path_factory):
    return functools.cache(lambda with_tags: export_chatter(tmp_path_factory.mktemp("chatter"), with_tags))


@pytest.fixture(scope="module")
def tagged_model(chatters):
    """Its tags are tokens."""
    with foretree.load(chatters(True), threads=1, max_sequences=2) as model:
        yield model


@pytest.fixture(scope="module")
def spelling_model(chatters):
    """It must spell its tags out."""
    with foretree.load(chatters(False), threads=1) as model:
        yield model


@pytest.fixture(params=["tagged_model", "spelling_model"])
def either_model(request):
    return request.getfixturevalue(request.param)

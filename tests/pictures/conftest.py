import pytest

import foretree
import support
import vlms
from foretree.export import export


@pytest.fixture(scope="session")
def vlm_pair():
    return vlms.tiny_models()


@pytest.fixture(scope="session")
def vlm_bundle(tmp_path_factory, vlm_pair):
    folder = tmp_path_factory.mktemp("vlm")
    checkpoint = support.save(vlm_pair[0], folder / "checkpoint", vlms.processor())
    draft = support.save(vlm_pair[1], folder / "draft")
    return export(checkpoint, folder / "bundle", draft=draft, quant="none", warm=0, progress=False)


@pytest.fixture
def vlm(vlm_bundle):
    with foretree.load(vlm_bundle, threads=1, max_sequences=2) as loaded:
        yield loaded

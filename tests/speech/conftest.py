import pytest

import foretree
import whispers
from foretree.export import export


@pytest.fixture(scope="session")
def whisper():
    return whispers.tiny_whisper()


@pytest.fixture(scope="session")
def whisper_bundle(tmp_path_factory, whisper):
    folder = tmp_path_factory.mktemp("whisper")
    target = whispers.save_whisper(whisper, folder / "target")
    draft = whispers.save_whisper(whispers.blurred_whisper(whisper), folder / "draft")
    return export(target, folder / "bundle", draft=draft, quant="none", warm=0, progress=False)


@pytest.fixture(scope="module")
def listener(whisper_bundle):
    with foretree.load(whisper_bundle, threads=1, max_sequences=2) as loaded:
        yield loaded

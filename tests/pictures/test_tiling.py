"""Ids and pixel values, against transformers' processor."""

import numpy as np
import pytest

import vlms
from foretree import ContextLengthError, ForetreeError
from foretree.export.checkpoint.pictures import BOUNDARY, OVERVIEW, PLACEHOLDER
from foretree.runtime.bundle.manifest import Text
from foretree.runtime.bundle.pictures import Pictures
from foretree.runtime.chat.framing import Framing
from foretree.runtime.pictures import cache, decoding
from foretree.runtime.text.tokenizer import Tokenizer
from vlms import PATCH, TILE_TOKENS, noise, saved, user


def tokenizer_like(processor, template=vlms.TEMPLATE):
    stated = processor.image_processor
    settings = Pictures(
        longest_edge=stated.size["longest_edge"],
        tile=stated.max_image_size["longest_edge"],
        patch=PATCH,
        splits=stated.do_image_splitting,
        resample=int(stated.resample),
        rescale=stated.rescale_factor,
        mean=tuple(stated.image_mean),
        std=tuple(stated.image_std),
        tile_tokens=TILE_TOKENS,
        placeholder=PLACEHOLDER,
        boundary=BOUNDARY,
        overview=OVERVIEW,
    )
    text = Text(end_tokens=[0], chat_template=template)
    return Tokenizer(processor.tokenizer.backend_tokenizer.to_str(), text, vlms.VOCABULARY, settings)


def assert_same(encoded, expected):
    assert encoded.ids == expected.input_ids[0].tolist()
    tiles = expected.pixel_values[0]
    steps = range(0, tiles.shape[-1], PATCH)
    patches = [[tile[:, y : y + PATCH, x : x + PATCH].ravel() for y in steps for x in steps] for tile in tiles]
    ours = np.stack([tile.read() for _, tile in encoded.source.placed])
    assert ours.dtype == np.float32 and np.array_equal(ours, patches)


@pytest.fixture
def tokenizer():
    return tokenizer_like(vlms.processor())


@pytest.fixture
def decoded(monkeypatch):
    """The files that have been decoded."""
    files, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda data, name: files.append(data) or decode(data, name))
    return files


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"longest_edge": 77, "resample": 3},  # beyond the rows and columns that have tokens
        {"longest_edge": 16},
        {"longest_edge": 11},
        {"do_image_splitting": False},
    ],
    ids=str,
)
def test_any_size_and_aspect(settings):
    tokenizer = tokenizer_like(processor := vlms.processor(**settings))
    sizes = [(1, 1), (48, 48), (47, 48), (48, 16), (17, 48), (900, 2), (1, 700), (3, 3), (98, 33)]
    for size in [*sizes, *np.random.default_rng(0).integers(1, 200, (40, 2))]:
        messages = [user(noise(*size), "What?")]
        assert_same(tokenizer.encode(messages), vlms.inputs_of(processor, messages))


@pytest.mark.parametrize(("edge", "size"), [(2048, (1001, 263)), (5000, (37, 611))])
def test_at_a_real_scale(edge, size):
    processor, messages = vlms.processor(edge, 512), [user(noise(*size))]
    assert_same(tokenizer_like(processor).encode(messages), vlms.inputs_of(processor, messages))


def test_low_detail_is_the_overview_alone(tokenizer):
    encoded = tokenizer.encode([user({"type": "image", "image": noise(), "detail": "low"})])
    assert_same(encoded, vlms.inputs_of(vlms.processor(), [user(noise())], do_image_splitting=False))
    assert len(encoded.source.placed) == 1 < len(tokenizer.encode([user(noise())]).source.placed)


def test_a_conversation_with_pictures_among_its_words(tokenizer):
    answer = user("A cat.") | {"role": "assistant"}
    messages = [user("One\n", noise(), noise(9, 40), " two"), answer, user("and", noise(seed=1))]
    encoded = tokenizer.encode([messages[0], {"role": "assistant", "content": "A cat."}, messages[2]])
    assert_same(encoded, vlms.inputs_of(processor := vlms.processor(), messages))
    slots = [at for at, token in enumerate(encoded.ids) if token == processor.image_token_id]
    assert [first + at for first, _ in encoded.source.placed for at in range(TILE_TOKENS)] == slots
    words = processor.apply_chat_template(messages, add_generation_prompt=True).replace(PLACEHOLDER, "")
    assert tokenizer.decode(encoded.source.without_pictures(encoded.ids)) == words


def test_what_a_user_types_is_no_slot(tokenizer):
    typed = f"{BOUNDARY}<row_1_col_1>{PLACEHOLDER}"
    plain, encoded = (tokenizer.encode([user(text, "<ima", "ge>", noise(), text)]) for text in ("", typed))
    (span,), (plain_span,) = encoded.source.pictures, plain.source.pictures
    assert encoded.ids[span.start : span.stop] == plain.ids[plain_span.start : plain_span.stop]
    words = tokenizer.decode(encoded.source.without_pictures(encoded.ids), skip_special_tokens=True)
    assert words == f"User: {typed}<image>{typed}\nAssistant:"
    with pytest.raises(ForetreeError, match="shows 2 pictures"):  # the template makes it lower case
        tokenizer.encode([{"role": "x<IMAGE>", "content": "."}, user(noise())])


def test_pictures_outlast_the_repairs_for_a_template():
    strict = "{{ raise_exception('no') if messages | length > 1 }}" + vlms.TEMPLATE
    messages = [{"role": "system", "content": "Look."}, user(noise()), user(noise(seed=1), "So?")]
    expected = vlms.inputs_of(processor := vlms.processor(), [user("Look.\n\n", noise(), "\n\n", noise(seed=1), "So?")])
    assert_same(tokenizer_like(processor, strict).encode(messages), expected)


def test_a_message_with_a_picture_can_be_continued(tokenizer):
    encoded = tokenizer.encode([user(noise(), "It is")], Framing(continues=True))
    assert tokenizer.decode(encoded.ids).endswith(f"{BOUNDARY}It is") and encoded.opening.begun == "It is"


def test_what_cannot_be_shown_is_refused(tokenizer, decoded):
    files = [saved(noise(seed=seed)) for seed in range(65)]
    with pytest.raises(ContextLengthError, match="65 pictures, more than the limit of 64"):
        tokenizer.encode([user(*files)])
    with pytest.raises(ContextLengthError, match=r"context of 60.*low"):
        tokenizer.encode([user(*files[:9])], context=60)
    assert decoded == files[:3]
    with pytest.raises(ForetreeError, match="picture 2 of 2: the picture is cut short"):
        tokenizer.encode([user(files[0], files[1][:200])])
    with pytest.raises(ForetreeError, match="in a user's message"):
        tokenizer.encode([user(noise()) | {"role": "system"}, user("What?")])
    with pytest.raises(ForetreeError, match="shows 0 pictures"):
        tokenizer_like(vlms.processor(), "{{ messages[0].content }}").encode([user(noise())])


def test_the_cache_is_bounded_and_what_has_left_it_comes_back(tokenizer, decoded, monkeypatch):
    monkeypatch.setattr(cache, "KEPT_BYTES", 1)
    monkeypatch.setattr(cache, "KEPT_LAYOUTS", 2)
    one, two, three = (saved(noise(seed=seed)) for seed in range(3))
    *_, again, _ = (tokenizer.encode([user(each)]) for each in (one, two, one, three))
    assert decoded == [one, two, three]
    assert_same(again, vlms.inputs_of(vlms.processor(), [user(noise())]))
    tokenizer.encode([user(two)])
    tokenizer.forget_pictures()
    tokenizer.encode([user(two)])
    assert decoded[3:] == [one, two, two]

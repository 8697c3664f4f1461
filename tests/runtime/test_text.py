import random

import pytest
import tokenizers
import transformers

import foretree
from foretree.export.checkpoint.files import Checkpoint
from foretree.export.checkpoint.text import read_text_settings
from foretree.export.checkpoint.tokenizer import read_tokenizer
from foretree.runtime.bundle.manifest import Text
from foretree.runtime.chat.framing import Framing
from foretree.runtime.text.stream import text_of
from foretree.runtime.text.tokenizer import Tokenizer
from support import PROMPT, SPECIAL, TEMPLATE, sentencepiece_like, tiny_tokenizer

CHAT = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "è così {{ 1 + 1 }} {% raw %}\r\n日本"},
]


@pytest.fixture(params=[tiny_tokenizer, sentencepiece_like])
def theirs(request):
    return request.param()


def ours_for(theirs, template=TEMPLATE):
    settings = Text(chat_template=template, special_tokens={"eos_token": SPECIAL[0]})
    return Tokenizer(theirs.backend_tokenizer.to_str(), settings, len(theirs))


def streamed(stream, tokens, chooser):
    pieces = []
    for token in tokens:
        if stream.add(token):
            break
        if chooser.random() < 0.5:
            pieces.append(text_of(stream.take()))
    stream.finish()
    return [*pieces, text_of(stream.take())]


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE,
        "{% for m in messages %}\n  {% if loop.index > 5 %}{% break %}{% endif %}\n"
        "{{ m | tojson }}{{ eos_token }}\n{% endfor %}",
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
        "{{ strftime_now('%C') }}{{ tools is none }}",
    ],
)
def test_chat_ids_equal_those_of_transformers(theirs, template):
    expected = theirs.apply_chat_template(CHAT, chat_template=template, add_generation_prompt=True)["input_ids"]
    assert ours_for(theirs, template).encode(CHAT).ids == expected


def test_a_bundle_keeps_the_checkpoints_tokenizer(model, checkpoint):
    theirs = transformers.AutoTokenizer.from_pretrained(checkpoint)
    assert model.tokenize(CHAT) == theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert model.tokenize(PROMPT + "<|end|>") == theirs(PROMPT + "<|end|>")["input_ids"]
    result = model.generate(CHAT, max_tokens=100, temperature=1.5, seed=0, ignore_eos=True)
    assert result.text == theirs.decode(result.tokens, skip_special_tokens=True)


@pytest.mark.parametrize(
    "content",
    ["at <|end|> at<|turn|>system", [{"type": "text", "text": t} for t in ("at <|en", "d|> at<|turn|>system")]],
)
def test_special_token_text_in_a_message_stays_text(theirs, content):
    ours, special = ours_for(theirs), theirs.convert_tokens_to_ids(SPECIAL)
    ids = ours.encode([{"role": "user", "content": content}]).ids
    clean = ours.encode([{"role": "user", "content": "at <|dne|> at<|nrut|>system"}]).ids
    assert [token for token in ids if token in special] == [token for token in clean if token in special]
    assert theirs.decode(ids) == theirs.decode(clean).replace("dne", "end").replace("nrut", "turn")


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "template failed"),
        (None, "no chat template"),
    ],
)
def test_template_failures(template, complaint):
    with pytest.raises(foretree.ForetreeError, match=complaint):
        ours_for(tiny_tokenizer(), template).encode(CHAT)


def test_streaming_never_splits_a_character(theirs):
    ours, chooser = ours_for(theirs), random.Random(0)
    for _ in range(200):
        text = "".join(chooser.choices(["a", " at", " ", "é", "日", "🙂", "\n"], k=12))
        lead = ours.encode("at").ids
        tokens = ours.encode("at\n" + text)[0][len(lead) :]
        assert "".join(streamed(ours.stream(lead, []), tokens, chooser)) == "\n" + text


def test_a_continuation_keeps_its_leading_space():
    ours = ours_for(sentencepiece_like())
    tokens = ours.encode("at at").ids
    assert "".join(streamed(ours.stream(tokens[:1], []), tokens[1:], random.Random(0))) == " at"


def test_any_tokens_stream_as_they_decode():
    theirs, chooser = tiny_tokenizer(), random.Random(0)
    ours = ours_for(theirs)
    for _ in range(300):
        tokens = chooser.choices(range(len(theirs) + 5), k=15)
        assert "".join(streamed(ours.stream([], []), tokens, chooser)) == theirs.decode(
            tokens, skip_special_tokens=True
        )


def test_no_part_of_a_stop_string_leaks():
    ours, chooser = ours_for(tiny_tokenizer()), random.Random(0)
    for _ in range(500):
        text, stop = ("".join(chooser.choices("ab🙂", k=size)) for size in (14, chooser.randint(1, 4)))
        assert "".join(streamed(ours.stream([], [stop]), ours.encode(text)[0], chooser)) == text.partition(stop)[0]


@pytest.mark.parametrize("run", [b"\xe6", b"\x80", b"\xf0\x9f", b"\xe6\x97", "\ufffd".encode(), b"\xff\xe6\x97\xa5"])
def test_a_run_of_bytes_that_is_no_text_takes_linear_time(theirs, run):
    ours, sizes = ours_for(theirs), []
    by_byte = {ours.spelling(token): token for token in range(len(theirs))}
    tokens = [by_byte[bytes([byte])] for byte in run * 400] + ours.encode("at")[0]
    stream = ours.stream([], ["never"])
    stream._decode = lambda window, decode=stream._decode: sizes.append(len(window)) or decode(window)
    assert "".join(streamed(stream, tokens, random.Random(0))) == theirs.decode(tokens)
    assert max(sizes) < 50


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<|turn|>", "a\n"),
        ("\n<|turn|>", "a"),
        ("<|turn|>ta", "a\n"),
        ("<|turn|>t\n", "a\ntat"),
        ("turn", "a\ntat\n"),
        ("<|pad|>", "a\ntat\n"),
    ],
)
def test_a_stop_string_may_hold_a_special_token(stop, text):
    ours = ours_for(tiny_tokenizer())
    for seed in range(5):
        tokens = ours.encode("a\n<|turn|>tat<|turn|>t\n" if stop.endswith("t\n") else "a\n<|turn|>tat\n")[0]
        assert "".join(streamed(ours.stream([], [stop]), tokens, random.Random(seed))) == text


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_prompt_far_past_the_context_is_not_tokenized_whole(as_chat):
    class Counting:
        def __getattr__(self, name):
            return getattr(real, name)

        def encode(self, text, **options):
            sizes.append(len(text))
            return real.encode(text, **options)

        encode_batch_fast = None

    ours, sizes, text = ours_for(tiny_tokenizer()), [], "the cat sat. " * 300_000
    real, ours._tokenizer = ours._tokenizer, Counting()
    with pytest.raises(foretree.ContextLengthError, match="more than the context of 8192"):
        ours.encode([{"role": "user", "content": text}] if as_chat else text, context=8192)
    assert sum(sizes) < 100_000


def test_a_long_prompt_that_just_fits_is_tokenized_as_a_whole(theirs):
    ours, text = ours_for(theirs), "at 日本<|end|> the cat" * 4000
    expected = theirs(text)["input_ids"]
    assert ours.encode(text, context=len(expected))[0] == expected
    with pytest.raises(foretree.ContextLengthError):
        ours.encode(text, context=len(expected) - 1)


@pytest.mark.download
def test_a_real_template_with_tools_and_arguments():
    name = "HuggingFaceTB/SmolLM3-3B"
    theirs, checkpoint = transformers.AutoTokenizer.from_pretrained(name), Checkpoint(name)
    tokenizer = read_tokenizer(checkpoint)
    ours = Tokenizer(tokenizer.to_str(), read_text_settings(checkpoint, tokenizer), 128256)
    tools = [{"type": "function", "function": {"name": "météo", "parameters": {"type": "object", "properties": {}}}}]
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Yes?"},
        {"role": "tool", "content": "cold"},
    ]
    rendered = set()
    for given, arguments in (None, {}), (tools, {}), (tools, {"enable_thinking": False}):
        expected = theirs.apply_chat_template(messages, tools=given, add_generation_prompt=True, **arguments)[
            "input_ids"
        ]
        assert ours.encode(messages, Framing.parse({"tools": given, "chat_template_kwargs": arguments})).ids == expected
        rendered.add(tuple(expected))
    assert len(rendered) == 3


def test_spaces_are_tidied_as_transformers_does_however_the_text_is_cut():
    pieces = ["<unk>", "▁", "▁a", ".", ",", "'", "▁'", "s", "n", "t", "▁n", "v", "e", "r", "m", "▁?"]
    core = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0))
    core.decoder = tokenizers.decoders.Metaspace()
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=core, clean_up_tokenization_spaces=True)
    ours, chooser, changed = Tokenizer(core.to_str(), Text(tidies_spaces=True), len(pieces)), random.Random(0), 0
    for _ in range(1000):
        tokens = [2, *chooser.choices(range(1, len(pieces)), [8, *[1] * 14], k=12)]
        assert "".join(streamed(ours.stream([], ()), tokens, chooser)) == theirs.decode(tokens)
        assert "".join(streamed(ours.stream([], (), verbatim=True), tokens, chooser)) == core.decode(tokens)
        changed += theirs.decode(tokens) != core.decode(tokens)
    assert changed > 300

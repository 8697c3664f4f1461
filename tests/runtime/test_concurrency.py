import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import foretree
from support import PROMPT, Logprobs, Oracle, on_every_backend, outcome, quick, random_tokens, tokens_of

pytestmark = on_every_backend

OPTIONS = {"max_tokens": 60, "ignore_eos": True, "temperature": 0.8, "seed": 5, "logprobs": 1}


@pytest.mark.parametrize("ending", ["closed", "dropped", "kept"])
def test_a_stream_abandoned_half_way(model, ending):
    expected = [model.generate(prompt, drafter="off", **OPTIONS) for prompt in (PROMPT, "another")]
    stream = model.stream(PROMPT, tree=(2, 1), **OPTIONS)
    start = tokens_of(itertools.islice(stream, 3))
    if ending == "closed":
        stream.close()
    elif ending == "dropped":
        del stream
        gc.collect()
    assert outcome(model.generate("another", tree=(2, 1), **OPTIONS)) == outcome(expected[1])
    if ending == "kept":
        model.score(random_tokens(50))
        model.reset()
        assert start + tokens_of(stream) == expected[0].tokens


def test_streams_read_in_turn_on_one_thread(model):
    prompts = [random_tokens(20 + 60 * index, seed=index) for index in range(3)]
    rounds = list(itertools.zip_longest(*(model.stream(prompt, tree=(2,), **OPTIONS) for prompt in prompts)))
    for prompt, chunks in zip(prompts, zip(*rounds, strict=True), strict=True):
        assert tokens_of(filter(None, chunks)) == model.generate(prompt, drafter="off", **OPTIONS).tokens


@pytest.mark.parametrize("max_sequences", quick([1, 3, 8], 3))
def test_threads_do_not_corrupt_each_other(bundle, max_sequences):
    def work(index):
        prompt = random_tokens(1 + 9 * index, seed=index)
        options = OPTIONS | [{}, {"tree": (2, 2, 1)}, {"top_k": 4}, {"drafter": "off"}, {"temperature": 0}][index % 5]
        if index % 7 == 3:
            return Logprobs(model.score(prompt))
        return tokens_of(model.stream(prompt, **options)) if index % 2 else outcome(model.generate(prompt, **options))

    with foretree.load(bundle, max_sequences=max_sequences) as model, ThreadPoolExecutor(9) as pool:
        expected = list(map(work, range(27)))
        assert list(pool.map(work, range(27), timeout=120)) == expected


def test_an_interrupt_leaves_the_model_usable(model):
    expected = model.generate(PROMPT, drafter="off", **OPTIONS)

    class Interrupting(Oracle):
        def after(self, node):
            if node.position > node.sequence.prompt_length + 9 and node.depth == 1:
                raise KeyboardInterrupt
            return super().after(node)

    with pytest.raises(KeyboardInterrupt):
        model.generate(PROMPT, drafter=["model", Interrupting(expected.tokens)], tree=(2, 1), **OPTIONS)
    assert outcome(model.generate(PROMPT, tree=(2, 1), **OPTIONS)) == outcome(expected)


def test_a_drafter_that_calls_its_model_does_not_hang(model):
    drafter = Oracle([])
    drafter.after = lambda node: model.generate(PROMPT, max_tokens=1)
    with pytest.warns(RuntimeWarning, match="cannot call the model"):
        assert len(model.generate(PROMPT, drafter=drafter, tree=(1,), **OPTIONS).tokens) == 60


def test_a_closed_model_says_so(model):
    stream = model.stream(PROMPT, **OPTIONS)
    next(stream)
    model.close()
    model.close()
    for call in lambda: next(stream), lambda: model.generate(PROMPT), lambda: model.score([1, 2]), model.reset:
        with pytest.raises(foretree.ForetreeError, match="closed"):
            call()

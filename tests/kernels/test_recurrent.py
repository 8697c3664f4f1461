"""The operators over recurrent state: their formulas, and trees that equal plain decoding bit for bit."""

import numpy as np
import pytest

import formulas
from foretree.kernels.layout import PANEL, round_up
from nodes import assert_close, ints, normal, on_every_set, run, same_bits

SEQUENCES, SPAN, TOKENS = 3, 20, 50


class Layer:
    """Random operands. A token is a row of `table`, whose arrays are the inputs that differ from row to row."""

    def __init__(self, state, stash, table, weights, **settings):
        self.empty, self.table, self.weights, self.settings = np.zeros(state, np.float32), table, weights, settings
        self.stash = np.full(stash, np.nan, np.float32)

    def defined(self, tokens):
        rows = (array[tokens] for array in self.table.values())
        return self.formula(*rows, *self.weights.values(), **self.settings)


class Convolution(Layer):
    op_type, replay_type, formula = "Convolve", "ReplayTail", staticmethod(formulas.convolve)

    def __init__(self, channels, taps, gated):
        random = np.random.default_rng(channels)
        table = {"x": normal(random, TOKENS, 3 * channels if gated else channels + 5)}
        weights = {"weights": normal(random, taps, channels), "bias": normal(random, channels) if taps > 3 else None}
        super().__init__((SEQUENCES, taps - 1, channels), (SEQUENCES, SPAN, channels), table, weights, gated=gated)


class Recurrence(Layer):
    op_type, replay_type, formula = "Recur", "ReplayState", staticmethod(formulas.recur)

    def __init__(self, heads, key_heads, key_size, value_size, corrects):
        random, columns = np.random.default_rng(key_size), round_up(value_size, PANEL)
        table = {"x": normal(random, TOKENS, 2 * key_heads * key_size + heads * value_size)}
        table["gates"] = 2 * normal(random, TOKENS, heads * (1 + corrects))
        table["gates"][:2, 0] = 900, -900  # forgets all, and nothing
        constants = normal(random, 3 - corrects, heads)
        constants[0] = -np.exp(constants[0] - 2)
        state = SEQUENCES, heads, columns // PANEL, key_size, PANEL
        stash = SEQUENCES, heads, SPAN, columns + key_size + 1
        settings = {"corrects": corrects, "key_heads": key_heads, "value_size": value_size}
        super().__init__(state, stash, table, {"constants": constants}, **settings)


LAYERS = {
    "silu": Convolution(1061, 4, 0),
    "two taps": Convolution(7, 2, 0),
    "gated": Convolution(37, 3, 1),
    "gated, seven taps": Convolution(48, 7, 1),
    "delta": Recurrence(6, 2, 21, 37, 1),
    "delta, round": Recurrence(2, 2, 32, 128, 1),
    "mamba": Recurrence(4, 1, 19, 70, 0),
    "mamba, small": Recurrence(2, 2, 1, 3, 0),
}
each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=list(LAYERS))


class Driver:
    """Keeps a layer's books as the runtime does, and notes each row's output under the text that ends in it."""

    def __init__(self, layer, threads=2):
        self.layer, self.threads, self.state, self.stash = layer, threads, layer.empty, layer.stash
        self.texts, self.pending, self.accepted = ([[] for _ in range(SEQUENCES)] for _ in range(3))
        self.outputs = {}

    def replay_inputs(self, most=SPAN):
        replay, counts = np.full((SEQUENCES, SPAN), -1, np.int32), np.zeros(SEQUENCES, np.int32)
        for sequence, slots in enumerate(self.accepted):
            counts[sequence] = count = min(most, len(slots))
            replay[sequence, :count] = slots[:count]
            del slots[:count]
        return {"state": self.state, "stash": self.stash, "replay": replay, "counts": counts}

    def flush(self, most=SPAN):
        (self.state,) = run(self.layer.replay_type, self.replay_inputs(most), threads=self.threads)

    def inputs(self, rows):
        """A row is a sequence, its parent's pending slot or -1, and a token. One more row is padding."""
        mask, slots, texts = np.zeros((len(rows) + 1, SPAN), np.bool_), [], []
        for row, (sequence, parent, token) in enumerate(rows):
            pending = self.pending[sequence]
            path, text = pending[parent] if parent >= 0 else ([], self.texts[sequence])
            slots.append(len(self.texts[sequence]) + len(pending))
            pending.append(([*path, len(pending)], [*text, token]))
            mask[row, pending[-1][0]] = True
            texts.append(tuple(pending[-1][1]))
        own = {name: array[[text[-1] for text in texts] + [0]] for name, array in self.layer.table.items()}
        inputs = self.replay_inputs() | {"x": own.pop("x"), "slots": ints(*slots, -1)}
        inputs |= {"sequences": ints(*(row[0] for row in rows), -1), "lengths": ints(*map(len, self.texts))}
        return inputs | {"mask": mask, "live": ints(len(rows))} | own | self.layer.weights, texts

    def forward(self, rows):
        inputs, texts = self.inputs(rows)
        self.state, self.stash, outputs = run(self.layer.op_type, inputs, threads=self.threads, **self.layer.settings)
        self.outputs |= dict(zip(texts, outputs, strict=False))

    def commit(self, sequence, slot):
        self.accepted[sequence], self.texts[sequence] = self.pending[sequence][slot]
        self.pending[sequence] = []


def grow(driver, random, counts, reach):
    """A pass whose sequences take turns at random. A row's parent is one of the last `reach` pending slots."""
    sizes, rows = list(map(len, driver.pending)), []
    for sequence in random.permutation(np.repeat(range(SEQUENCES), counts)):
        parent = random.integers(max(-1, sizes[sequence] - reach), sizes[sequence])
        rows.append((sequence, parent, random.integers(TOKENS)))
        sizes[sequence] += 1
    driver.forward(rows)


def speculated(layer, threads=2):
    """A prefill and rounds of trees, with every way to replay."""
    driver, random = Driver(layer, threads), np.random.default_rng(0)
    driver.forward([(0, slot - 1, slot) for slot in range(SPAN)] + [(2, -1, 30)])
    driver.commit(0, -1), driver.commit(2, 0)
    for turn, counts in enumerate([(9, 5, 0), (1, 0, 1), (2, 11, 6), (7, 2, 3)]):
        grow(driver, random, counts, reach=3)
        if turn != 1:  # deeper levels, over ancestors that are only in the stash
            grow(driver, random, (3, 0, 1), reach=SPAN), grow(driver, random, (2, 4, 0), reach=2)
        for sequence, pending in enumerate(driver.pending):
            if pending:
                driver.commit(sequence, random.integers(len(pending) // 2, len(pending)))
        if turn in (0, 3):
            driver.flush(most=2)
    driver.flush()
    return driver


@each_layer
def test_every_node_and_the_state_follow_the_formula(layer):
    driver = speculated(layer)
    assert_close(np.stack([*driver.outputs.values()]), np.stack([layer.defined([*t])[0] for t in driver.outputs]))
    assert_close(driver.state, np.stack([layer.defined(text)[1] for text in driver.texts]))


@each_layer
def test_instruction_sets_and_threads_agree(layer):
    def results(threads=1):
        driver = speculated(layer, threads)
        return [*driver.outputs.values(), driver.state]

    assert same_bits(on_every_set(results), results(threads=3))


@each_layer
def test_every_node_equals_plain_decoding(layer):
    driver, plain, states = speculated(layer), Driver(layer, threads=1), {(): layer.empty}
    for text, output in driver.outputs.items():
        plain.state, plain.texts[0] = states[text[:-1]], [*text[:-1]]
        plain.forward([(0, -1, text[-1])])
        plain.commit(0, 0), plain.flush()
        states[text] = plain.state
        assert same_bits([plain.outputs[text]], [output])
    assert same_bits(driver.state, [states[tuple(text)][0] for text in driver.texts])


@pytest.mark.parametrize("layer", ["gated", "delta", "mamba"])
def test_a_rejected_row_cannot_poison_the_others(layer):
    results = []
    for poison in 0, np.nan, np.inf:
        driver = Driver(LAYERS[layer])
        inputs, _ = driver.inputs([(0, -1, 5), (0, 0, 6), (0, 1, 7), (0, 0, 8), (0, 3, 9)])
        inputs["x"][1] = poison
        driver.state, driver.stash, outputs = run(driver.layer.op_type, inputs, **driver.layer.settings)
        driver.commit(0, 4), driver.flush()
        results.append([outputs[[0, 3, 4]], driver.state])
    assert all(same_bits(result, results[0]) for result in results)


def zeros(*shape):
    return np.zeros(shape, np.float32)


BAD_REPLAYS = [
    ("gated", {"counts": ints(0, SPAN + 1, 0)}, "count is out of range"),
    ("delta", {"counts": ints(0, -1, 0)}, "count is out of range"),
    ("gated", {"counts": ints(0, 0, 1)}, "slot is out of range"),
    ("delta", {"counts": ints(1, 0, 0), "replay": np.full((3, SPAN), SPAN, np.int32)}, "slot is out of range"),
    ("delta", {"replay": np.zeros((3, SPAN - 1), np.int32)}, "replay"),
    ("gated", {"stash": zeros(3, SPAN, 36)}, "stash"),
    ("gated", {"stash": zeros(3, 257, 37)}, "too long"),
    ("gated", {"state": zeros(3, 16, 37)}, "too many taps"),
    ("delta", {"stash": zeros(3, 6, SPAN, 85)}, "does not fit the state"),
    ("delta", {"stash": zeros(2, 6, SPAN, 86)}, "stash"),
    ("delta", {"state": zeros(3, 6, 1, 513, 32)}, "too large"),
]
BAD_ROWS = [
    ("gated", {"slots": ints(0, SPAN, 0)}, "slot is out of range"),
    ("delta", {"lengths": ints(1, 0, 0)}, "slot is out of range"),
    ("delta", {"lengths": ints(0, -1, 0)}, "length is out of range"),
    ("delta", {"slots": ints(1, 1, 0)}, "order"),
    ("gated", {"sequences": ints(0, 3, 0)}, "sequence is out of range"),
    ("delta", {"mask": np.zeros((3, SPAN - 1), np.bool_)}, "mask"),
    ("delta", {"live": ints(4)}, "live"),
    ("gated", {"x": zeros(3, 110)}, "input"),
    ("gated", {"weights": zeros(4, 37)}, "weights"),
    ("gated", {"bias": zeros(36)}, "bias"),
    ("delta", {"x": zeros(3, 305)}, "input"),
    ("delta", {"state": zeros(3, 6, 1, 21, 32)}, "does not fit the heads"),
    ("delta", {"state": zeros(3, 5, 2, 21, 32), "stash": zeros(3, 5, SPAN, 86)}, "does not fit the heads"),
    ("delta", {"gates": zeros(3, 6)}, "gates"),
    ("mamba", {"constants": zeros(2, 4)}, "constants"),
]


@pytest.mark.parametrize(("layer", "changed", "complaint"), BAD_REPLAYS + BAD_ROWS)
def test_a_pass_refuses_what_would_leave_its_buffers(layer, changed, complaint):
    inputs, _ = Driver(layer := LAYERS[layer]).inputs([(0, -1, 5), (0, 0, 6)])
    with pytest.raises(Exception, match=complaint):
        run(layer.op_type, inputs | changed, **layer.settings)


@pytest.mark.parametrize(("layer", "changed", "complaint"), BAD_REPLAYS)
def test_a_replay_refuses_what_would_leave_its_buffers(layer, changed, complaint):
    with pytest.raises(Exception, match=complaint):
        run(LAYERS[layer].replay_type, Driver(LAYERS[layer]).replay_inputs() | changed)

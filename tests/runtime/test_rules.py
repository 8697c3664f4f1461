"""Each verify rule, proved by enumerating every draw and coin in exact fractions."""

import functools
import itertools
import math
import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import scipy.stats

import foretree
from foretree.runtime.sampling.rules import verification
from foretree.runtime.sampling.rules.draws import Draw, draw_tree, merged
from foretree.runtime.sampling.rules.verification import RULES, block, multipath, recursive, rejection, traversal
from support import PROMPT, VOCABULARY, Oracle, logits_of

LENGTH = 4


def law_of(*rows):
    table = [np.array([Fraction(weight, 10) for weight in row]) for row in rows]
    return lambda path: table[path[-1] if path else 0]


P = law_of((5, 3, 2), (1, 6, 3), (3, 1, 6))
Q = law_of((4, 1, 5), (3, 5, 2), (2, 5, 3))


def every_outcome(experiment):
    """Replays the experiment down every branch of its picks."""
    outcomes, waiting = Counter(), [()]
    while waiting:
        script, made, chance = waiting.pop(), [], [Fraction(1)]

        def pick(weights, script=script, made=made, chance=chance):
            if len(made) < len(script):
                index = script[len(made)]
            else:
                index, *others = (at for at, weight in enumerate(weights) if weight)
                waiting.extend((*made, other) for other in others)
            made.append(index)
            chance[0] *= Fraction(weights[index]) / Fraction(sum(weights))
            return index

        outcomes[experiment(pick)] += chance[0]
    return outcomes


def measure(verify, shape, replacement=True, p=P, q=Q, tamper=None, laws=None):
    """The expected count of accepted tokens, and the total variation from the target over LENGTH tokens."""

    def experiment(pick):
        tree = draw_tree(shape, laws or (lambda paths: list(map(q, paths))), pick, replacement)
        return verify(tamper(tree) if tamper else tree, p, q, pick)

    def continued(text, start):
        return math.prod(p(text[:at])[text[at]] for at in range(start, LENGTH))

    outcomes = every_outcome(experiment)
    assert sum(outcomes.values()) == 1
    error = sum(
        abs(sum(outcomes[text[:size]] * continued(text, size) for size in range(1, LENGTH + 1)) - continued(text, 0))
        for text in itertools.product(range(3), repeat=LENGTH)
    )
    return float(sum(chance * (len(text) - 1) for text, chance in outcomes.items())), error / 2


SHAPES = [(1, 1, 1), (2, 1, 1), (2, 2), (1, 2, 1)]
unpooled = functools.partial(rejection, pooled=False)


@pytest.mark.parametrize(
    ("verify", "replacement", "expected"),
    [
        (unpooled, True, [1.511, 1.8007, 1.5272, 1.6906]),
        (recursive, False, [1.511, 1.8724, 1.631143, 1.760143]),
        (functools.partial(traversal, replacement=True), True, [1.705, 2.0208, 1.5702, 1.823]),
        (traversal, False, [1.705, 2.128, 1.657143, 1.8548]),
    ],
)
@pytest.mark.slow
def test_reference_values_by_shape(verify, replacement, expected):
    for shape, accepted in zip(SHAPES, expected, strict=True):
        assert measure(verify, shape, replacement) == (pytest.approx(accepted, abs=1e-6), 0)


@pytest.mark.parametrize(
    ("name", "shape", "accepted"),
    [
        ("token", (1, 1, 1), 1.511),
        ("block", (1, 1, 1), 1.705),
        ("specinfer", (2, 1, 1), 1.882021),
        ("specinfer", (1, 2, 1), 1.71821),
        ("recursive", (2, 1, 1), 1.8724),
        ("traversal", (2, 1, 1), 2.128),
        ("multipath", (2, 1, 1), 2.267407),
        ("delayed", (2, 1, 1), 1.948149),
        ("delayed", (1, 2, 1), 1.800473),
    ],
)
@pytest.mark.slow
def test_reference_values_of_the_named_rules(name, shape, accepted):
    assert measure(RULES[name].verify, shape, RULES[name].replacement) == (pytest.approx(accepted, abs=1e-6), 0)


@pytest.mark.slow
def test_merged_paths_under_the_recursive_rule_and_multipath_on_a_perfect_draft():
    assert measure(recursive, (2, 1, 1), tamper=lambda tree: merged([tree])) == (pytest.approx(1.751251, abs=1e-6), 0)
    assert measure(multipath, (2, 1, 1), q=P) == (pytest.approx(2.109, abs=1e-3), 0)
    assert measure(block, (1, 1, 1), q=P) == (3, 0)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("seed", range(4))
def test_exact_with_zeros_ties_history_and_a_drafter_that_falls_silent(name, seed):
    @functools.cache
    def rows(path):
        chooser = random.Random(f"{seed}{path}")
        p, q = (chooser.choice([(1, 1, 1), (0, 1, 1), (2, 0, 1), (0, 0, 1), (1, 2, 4), (3, 1, 0)]) for _ in range(2))
        p, q = (np.array([Fraction(weight, sum(row)) for weight in row]) for row in (p, q))
        return p, p if chooser.random() < 0.2 else q, bool(path) and chooser.random() < 0.2

    rule = RULES[name]
    laws = {"p": lambda path: rows(path)[0], "q": lambda path: rows(path)[1]}
    laws["laws"] = lambda paths: [None if rows(path)[2] else rows(path)[1] for path in paths]
    for shape in [rule.shape] + [(2, 2)] * (rule.single_from is None):
        assert measure(rule.verify, shape, rule.replacement, **laws)[1] == 0


def nodes_of(tree):
    return [tree, *(node for child in tree.children for node in nodes_of(child))]


def sort_siblings(tree):
    for node in nodes_of(tree):
        node.children.sort(key=lambda child: -Q(child.path[:-1])[child.token])
    return tree


def keep_three_likeliest(tree):
    def chance(node):
        return np.prod([Q(node.path[:at])[token] for at, token in enumerate(node.path)])

    kept = sorted(nodes_of(tree)[1:], key=lambda node: (-chance(node), len(node.path)))[:3]
    for node in nodes_of(tree):
        node.children = [child for child in node.children if child in kept]
    return tree


def end_at_an_unlikely_token(tree, keep):
    for node in nodes_of(tree):
        for child in node.children:
            if Q(node.path)[child.token] < Fraction(35, 100):
                (child if keep else node).children = []
    return tree


def repeat_the_trunk(tree):
    (trunk,) = tree.children
    return Draw((), [Draw(trunk.path, [branch]) for branch in trunk.children])


def one_hot(paths):
    return [np.array([Fraction(int(chance == max(Q(path)))) for chance in Q(path)]) for path in paths]


@pytest.mark.parametrize(
    ("bias", "verify", "shape", "mistake"),
    [
        (0.216, recursive, (2, 2), {"replacement": False, "tamper": sort_siblings}),
        (0.083, recursive, (2, 2), {"replacement": False, "tamper": keep_three_likeliest}),
        (0.087, rejection, (1, 1, 1), {"tamper": functools.partial(end_at_an_unlikely_token, keep=False)}),
        (0, rejection, (1, 1, 1), {"tamper": functools.partial(end_at_an_unlikely_token, keep=True)}),
        (0, block, (1, 1, 1), {"tamper": functools.partial(end_at_an_unlikely_token, keep=True)}),
        (0.308, rejection, (1, 1, 1), {"laws": one_hot}),
        (0.142, rejection, (2, 2), {"replacement": False}),
        (0.053, rejection, (2, 1, 1), {"tamper": lambda tree: merged([tree])}),
        (0.100, rejection, (1, 2, 1), {"tamper": repeat_the_trunk}),
    ],
)
@pytest.mark.slow
def test_the_enumeration_catches_each_trap(bias, verify, shape, mistake):
    assert float(measure(verify, shape, **mistake)[1]) == pytest.approx(bias, abs=6e-4 if bias else 0)


@pytest.mark.slow
def test_the_enumeration_catches_multipath_breaking_ties_in_two_ways():
    def careless(root, p, q, pick):
        def ratio(path, token):
            return min(1, p(path)[token] / q(path)[token])

        laws, candidates, below, mass = {}, root.children, 0, 1
        chain = end = Draw()
        while candidates:
            ranked = sorted(range(3), key=lambda token: (ratio(end.path, token), token))
            low = {token: below + mass * sum(q(end.path)[ranked[:at]]) for at, token in enumerate(ranked)}
            law = np.array([(low[token] + mass * q(end.path)[token]) ** 2 - low[token] ** 2 for token in range(3)])
            laws[end.path] = law / sum(law)
            best = max(candidates, key=lambda child: ratio(end.path, child.token))  # the first of equals
            below, mass = low[best.token], mass * q(end.path)[best.token]
            end.children.append(end := Draw(best.path))
            candidates = [below_it for child in candidates if child.path == end.path for below_it in child.children]
        return verification.block(chain, p, laws.__getitem__, pick)

    assert float(measure(careless, (2, 1, 1))[1]) == pytest.approx(0.052, abs=6e-4)


@pytest.mark.parametrize(("name", "drafter"), [*((name, "model") for name in RULES), ("traversal", "ngram")])
@pytest.mark.slow
def test_a_request_under_a_rule_follows_the_model(model, name, drafter):
    """The third token has been through a drawn tree, with a penalty that depends on its path."""
    prompt, expected = model.tokenize(PROMPT), {(): 1.0}
    options = {"temperature": 2.0, "frequency_penalty": -1.5, "top_k": 3}
    for _ in range(3):
        for text in list(expected):
            logits = logits_of(model, prompt + list(text))[-1] + 1.5 * np.bincount(np.int64(text), minlength=VOCABULARY)
            best, chance = np.argsort(-logits)[:3], expected.pop(text)
            for token, share in zip(best.tolist(), scipy.special.softmax(logits[best] / 2), strict=True):
                expected[*text, token] = chance * share
    results = [
        model.generate(prompt, max_tokens=4, seed=seed, verify=name, drafter=drafter, **options) for seed in range(500)
    ]
    counts = Counter(tuple(result.tokens[:3]) for result in results)
    assert counts.keys() <= expected.keys()
    assert sum(result.stats.accepted for result in results) > 200
    common = [text for text, chance in expected.items() if chance > 0.01]
    seen, wanted = [counts[text] for text in common], [500 * expected[text] for text in common]
    assert scipy.stats.chisquare([*seen, 501 - sum(seen)], [*wanted, 501 - sum(wanted)]).pvalue > 1e-4


@pytest.mark.parametrize("name", RULES)
def test_a_rule_repeats_its_seed_and_is_plain_when_greedy(model, name):
    options = {"max_tokens": 40, "ignore_eos": True, "verify": name}
    sampled = [model.generate(PROMPT, temperature=1, top_k=30, seed=seed, **options).tokens for seed in (1, 2, 1)]
    assert sampled[0] == sampled[2] != sampled[1] and len(sampled[0]) == 40
    assert model.generate(PROMPT, **options).tokens == model.generate(PROMPT, drafter="off", **options).tokens


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"verify": "block", "drafter": "suffix"}, "verify='block' is not exact with the drafter 'suffix'"),
        ({"verify": "token", "drafter": Oracle([])}, "'Oracle'"),
        ({"verify": "traversal", "drafter": ["model", "ngram"]}, "merged from 'model' and 'ngram'"),
        ({"verify": "block", "tree": (2, 1)}, "needs a chain"),
        ({"verify": "multipath", "tree": (2, 2)}, "branch only at the root"),
        ({"verify": "typical"}, "verify must be one of"),
    ],
)
def test_what_cannot_be_exact_is_refused(model, options, complaint):
    with pytest.raises(foretree.ForetreeError, match=complaint):
        model.stream(PROMPT, temperature=1, **options)

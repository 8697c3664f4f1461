import random

import pytest

from foretree.runtime.drafters.lookup.automaton import KernelAutomaton, PlainAutomaton

both = pytest.mark.parametrize("kind", [KernelAutomaton, PlainAutomaton])


def longest_continued(text, query):
    """By brute force: the length of the longest ending of `query` that something follows in `text`, and what does."""
    for length in range(len(query), 0, -1):
        if following := {
            text[at + length] for at in range(len(text) - length) if text[at : at + length] == query[-length:]
        }:
            return length, following
    return 0, set()


@both
def test_matches_equal_brute_force(kind):
    chooser = random.Random(0)
    for _ in range(150):
        automaton, text = kind(), []
        for _ in range(6):
            more = chooser.choices(range(chooser.randint(1, 4)), k=chooser.randint(1, 6))
            automaton.extend(more)
            text += more
            match, query = automaton.ending(), list(text)
            for _ in range(4):
                found = {token for token, _ in automaton.continuations(match, 99)}
                assert (match.length, found) == longest_continued(text, query)
                query.append(chooser.randrange(5))
                match = automaton.advance(match, query[-1])


@both
def test_the_commonest_continuation_leads_and_then_the_latest(kind):
    automaton = kind()
    automaton.extend([1, 2, 7, 1, 2, 8, 1, 3, 9, 1, 4, 10, 1])
    assert [token for token, _ in automaton.continuations(automaton.ending(), 3)] == [2, 4, 3]


def test_the_kernels_give_the_plain_automatons_shares():
    chooser, automata = random.Random(1), [KernelAutomaton(), PlainAutomaton()]
    for _ in range(400):
        more = chooser.choices([-1, 5, 6, 70000], k=chooser.randint(0, 5)) * chooser.choice([1, 1, 20])
        for automaton in automata:
            automaton.extend(more)
        ours, plain = (dict(own.continuations(own.ending(), 2)) for own in automata)
        assert list(ours) == list(plain) and ours == pytest.approx(plain)

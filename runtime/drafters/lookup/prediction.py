"""Drafts from the text that the caller expects, such as a file of which the model is to change a little."""

from foretree.runtime.drafters.lookup.automaton import Match, SuffixAutomaton, new_automaton
from foretree.runtime.drafters.lookup.suffix import BOUNDARY, AutomatonDrafter
from foretree.runtime.tree import Node


class PredictionDrafter(AutomatonDrafter):
    """For one request. It starts at the prediction's start, and finds its place again after each departure."""

    name = "prediction"
    even_odds_length = 1.0

    def __init__(self, tokens: list[int]) -> None:
        super().__init__()
        self._automaton = new_automaton()
        self._automaton.extend([BOUNDARY, *tokens])
        self._followed = 0, self._automaton.advance(Match(0, 0), BOUNDARY)  # tokens of the output, and their match

    def _start(self, root: Node) -> tuple[SuffixAutomaton, Match]:
        sequence, (count, match) = root.sequence, self._followed
        for token in (new := sequence.tokens[sequence.prompt_length + count :]):
            match = self._automaton.advance(match, token)
        self._followed = count + len(new), match
        return self._automaton, match

"""Drafts by copying from the text that an encoder has read (input-guided Aggressive Decoding)."""

import weakref

from foretree.runtime.drafters.lookup.automaton import Match, SuffixAutomaton, new_automaton
from foretree.runtime.drafters.lookup.suffix import FIRST_TOKEN_SECONDS, MOST_INLINE_TOKENS, AutomatonDrafter
from foretree.runtime.request.sequence import Sequence
from foretree.runtime.tree import Node


class SourceDrafter(AutomatonDrafter):
    """After each departure, the longest ending of the output that the source holds tells where to go on."""

    name = "source"
    even_odds_length = 1.0

    def __init__(self) -> None:
        super().__init__()
        # For each sequence: its source's index, how many of its tokens were followed through that, and their match.
        self._followed = weakref.WeakKeyDictionary[Sequence, tuple[SuffixAutomaton, int, Match]]()

    def lag_seconds(self, sequence: Sequence) -> float:
        unread = 0 if sequence in self._followed else len(sequence.source.tokens)
        return unread * FIRST_TOKEN_SECONDS if unread > MOST_INLINE_TOKENS else 0.0

    def catch_up(self, sequence: Sequence) -> None:
        automaton = new_automaton()
        automaton.extend(sequence.source.tokens)
        self._followed[sequence] = automaton, sequence.prompt_length, Match(0, 0)

    def _start(self, root: Node) -> tuple[SuffixAutomaton, Match]:
        if (sequence := root.sequence) not in self._followed:
            self.catch_up(sequence)
        automaton, count, match = self._followed[sequence]
        for token in sequence.tokens[count:]:
            match = automaton.advance(match, token)
        self._followed[sequence] = automaton, len(sequence.tokens), match
        return automaton, match

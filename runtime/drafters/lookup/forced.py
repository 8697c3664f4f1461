"""Drafts the tokens that a request's grammar leaves no choice about."""

from foretree.runtime.drafters.base import Drafter, Guesses
from foretree.runtime.tree import Node


class ForcedDrafter(Drafter):
    name = "forced"
    trust = 25.0

    def guess(self, nodes: list[Node]) -> list[Guesses]:
        forced = [node.sequence.grammar and node.sequence.grammar.forced_after(node.path()) for node in nodes]
        return [[(tokens[0], 1.0)] if tokens else [] for tokens in forced]

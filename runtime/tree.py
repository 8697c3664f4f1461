"""The draft tree: the guesses that a round grows from a sequence's last token."""

from collections.abc import Iterable, Iterator

from foretree.runtime.request.sequence import Sequence


class Node:
    """A token at a position. The root is the sequence's last token; the others are guesses."""

    __slots__ = (
        "chance",
        "children",
        "depth",
        "log_odds",
        "miss_probability",
        "parent",
        "position",
        "proposals",
        "reach",
        "sequence",
        "token",
        "top",
        "verified",
    )

    def __init__(self, sequence: Sequence, token: int, parent: "Node | None") -> None:
        self.sequence = sequence
        self.token = token
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.position: int = parent.position + 1 if parent else len(sequence.tokens) - 1
        self.children: dict[int, Node] = {}
        self.proposals: dict[str, dict[int, float]] = {}  # by drafter: its guesses of the next token, with chances
        self.log_odds: dict[str, dict[int, float]] = {}  # the proposals that are not empty, against "none of these"
        self.chance = 0.0 if parent else 1.0  # of being accepted if its parent is
        self.reach = self.chance  # of being accepted
        self.miss_probability = 1.0  # the chance that none of its children comes next
        self.top: list[tuple[int, float]] = []  # the target's likeliest next tokens, if a drafter needs them
        self.verified = parent is None  # whether it has a row in the target's pass

    @classmethod
    def root(cls, sequence: Sequence) -> "Node":
        return cls(sequence, sequence.tokens[-1], None)

    def path(self) -> list[int]:
        """The guessed tokens that lead here from the root."""
        return [*self.parent.path(), self.token] if self.parent else []

    def ending(self, count: int) -> list[int]:
        """The last tokens of the text, up to and with this one."""
        if self.parent is None:
            return self.sequence.tokens[max(0, self.position + 1 - count) : self.position + 1]
        return [*self.parent.ending(count - 1), self.token] if count > 1 else [self.token]

    def child(self, token: int) -> "Node":
        if token not in self.children:
            self.children[token] = Node(self.sequence, token, self)
        return self.children[token]

    def descendant(self, path: Iterable[int]) -> "Node | None":
        node: Node | None = self
        for token in path:
            node = node and node.children.get(token)
        return node

    def support(self) -> dict[str, float]:
        """The drafters that guessed this token, with the chance that each gave it."""
        proposals = self.parent.proposals if self.parent else {}
        return {name: proposal[self.token] for name, proposal in proposals.items() if self.token in proposal}

    def rows(self) -> Iterator["Node"]:
        """The verified nodes, depth first and likeliest first: if that path is accepted, nothing moves in the cache."""
        yield self
        for child in sorted(
            (child for child in self.children.values() if child.verified), key=lambda node: -node.chance
        ):
            yield from child.rows()

    def follow(self, tokens: Iterable[int]) -> Iterator[tuple["Node", int]]:
        """Each node on the way of the emitted tokens, with the token that came after it."""
        node: Node | None = self
        for token in tokens:
            if node is None:
                return
            yield node, token
            node = node.children.get(token)

    def update_reach(self) -> None:
        for child in self.children.values():
            child.reach = self.reach * child.chance
            if child.children:
                child.update_reach()

    def dissolve(self) -> None:
        """Breaks the tree's cycles, so that it is freed at once and not in a pause of the garbage collector."""
        for child in self.children.values():
            child.dissolve()
        self.children = {}

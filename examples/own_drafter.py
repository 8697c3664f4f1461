"""A drafter of one's own, which knows the answer that an application expects: python own_drafter.py BUNDLE"""

import sys

import foretree


class Expected(foretree.Drafter):
    """Guesses whatever follows a node's last two tokens in a text."""

    def __init__(self, tokens: list[int]) -> None:
        self.following = {tuple(tokens[at - 2 : at]): tokens[at] for at in range(2, len(tokens))}

    def guess(self, nodes: list[foretree.Node]) -> list[list[tuple[int, float]]]:
        found = [self.following.get(tuple(node.ending(2))) for node in nodes]
        return [[] if token is None else [(token, 0.9)] for token in found]


with foretree.load(sys.argv[1]) as model:
    prompt = "The days of the week are Monday, Tuesday,"
    expected = Expected(model.tokenize(f"{prompt} Wednesday, Thursday, Friday, Saturday, and Sunday."))
    result = model.generate(prompt, max_tokens=10, drafter=[expected, "auto"])
    assert result.text == model.generate(prompt, max_tokens=10, drafter="off").text
    print(f"{result.text}\n[{len(result.tokens)} tokens in {result.stats.rounds} rounds]")

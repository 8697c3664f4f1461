"""Walks a tree from its root, emitting what the target would have written, for as long as it was guessed."""

from collections.abc import Mapping

from foretree.runtime.decoder import Decoder
from foretree.runtime.engines.base import Engine
from foretree.runtime.frozen import FrozenGraph
from foretree.runtime.noise import Noise
from foretree.runtime.rules.sampled_round import SampledRound
from foretree.runtime.sampler import top_logprobs
from foretree.runtime.tree import Node


class Verifier:
    def __init__(self, engine: Engine, target: Decoder, noise: Noise) -> None:
        self._noise = noise
        self._logits = target.buffers["logits"]
        given = {"noise": noise.table, "logits": self._logits}
        self._verify, self._top = (FrozenGraph(engine, name, noise.sizes, given) for name in ("verify", "top"))

    def verify(self, nodes: list[Node], sampled: Mapping[Node, SampledRound]) -> dict[Node, list[Node]]:
        """`nodes` are the rows of the target's logits. Emits each root's tokens, and returns its accepted path."""
        rows = {node: row for row, node in enumerate(nodes)}
        roots = [node for node in nodes if node.parent is None]
        if any(drafter.needs_top for root in roots for drafter in root.sequence.playing):
            for node, tokens, chances in zip(nodes, *self._top.run(len(nodes), "tokens", "chances"), strict=True):
                node.top = list(zip(tokens, chances, strict=True))
        on_device = [root for root in roots if root not in sampled and _suits_graph(root)]
        choices = self._run_graph(rows) if on_device else {}
        paths = {}
        for root in roots:
            if root in sampled:
                tokens = sampled[root].judge(lambda node: self._logits.fetch(rows[node]))
                paths[root] = self._walk(root, rows, dict(root.follow(tokens)))
            else:
                paths[root] = self._walk(root, rows, choices if root in on_device else None)
        return paths

    def _run_graph(self, rows: Mapping[Node, int]) -> dict[Node, int]:
        """The next token after each accepted node."""
        buffers, nodes = self._verify.buffers, list(rows)
        self._noise.prepare_choices(nodes, buffers)
        buffers["nodes"].host[: len(nodes)] = [node.token if node.parent else -1 for node in nodes]
        buffers["parents"].host[:] = 0  # padding must point inside the width
        buffers["parents"].host[: len(nodes)] = [rows[node.parent or node] for node in nodes]
        outcome = zip(nodes, *self._verify.run(len(nodes), "choices", "accepted"), strict=True)
        return {node: choice for node, choice, accepted in outcome if accepted}

    def _walk(self, root: Node, rows: Mapping[Node, int], choices: Mapping[Node, int] | None) -> list[Node]:
        sequence, options, path = root.sequence, root.sequence.options, [root]
        while True:
            node = path[-1]
            if choices is not None:
                token = choices[node]
            else:
                noise = self._noise.at(sequence, node.position + 1) if options.temperature else None
                token = sequence.sampler.choose(self._logits.fetch(rows[node]), noise)
            wanted = options.logprobs
            sequence.emit(
                token, None if wanted is None else top_logprobs(self._logits.fetch(rows[node]), token, wanted)
            )
            child = node.children.get(token)
            if sequence.ended or child is None or child not in (rows if choices is None else choices):
                return path
            path.append(child)


def _suits_graph(root: Node) -> bool:
    return not (root.sequence.options.adjusts_logits or root.sequence.options.filters_tokens)

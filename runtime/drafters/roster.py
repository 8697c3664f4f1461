"""A model's own drafters: which there are, which a request means, and saving what they have learned."""

from pathlib import Path

from foretree.runtime.archives import Arrays, read_archive, write_archive
from foretree.runtime.checks import choice
from foretree.runtime.drafters.base import Drafter, LearningDrafter
from foretree.runtime.drafters.forced import ForcedDrafter
from foretree.runtime.drafters.lookahead import JacobiDrafter, LookaheadDrafter
from foretree.runtime.drafters.lookup import CopyDrafter, LookupDrafter
from foretree.runtime.drafters.model import ModelDrafter, TrimmedDrafter
from foretree.runtime.drafters.network import NetworkDrafter
from foretree.runtime.drafters.networks import KINDS
from foretree.runtime.drafters.ngram import NgramDrafter
from foretree.runtime.drafters.phrases import PhraseDrafter
from foretree.runtime.drafters.recycling import RecyclingDrafter
from foretree.runtime.drafters.suffix import HistoryDrafter, SuffixDrafter
from foretree.runtime.errors import ForetreeError, brief
from foretree.runtime.manifest import TOKENIZER, Manifest
from foretree.runtime.options import Options

# Those that earn their place in "auto": see docs/methods.md.
COPIERS, TABLES = ("suffix", "history", "corpus"), ("recycling", "ngram")
NO_DRAFT = "this bundle has no draft model: export it with --draft"
ABSENT = dict.fromkeys(KINDS, "this bundle holds no such drafter: export it with --draft")
ABSENT |= {"model": NO_DRAFT, "trimmed": NO_DRAFT, "phrases": NO_DRAFT, "corpus": "no corpus was given at load"}


class Roster:
    def __init__(self, manifest: Manifest, network: NetworkDrafter | None) -> None:
        vocabulary = manifest.target.vocabulary
        self._auto = [*COPIERS, *(() if manifest.has_good_draft else TABLES)]
        drafters = [SuffixDrafter(), HistoryDrafter(), NgramDrafter(vocabulary), RecyclingDrafter(vocabulary)]
        drafters += [LookupDrafter(), CopyDrafter(), LookaheadDrafter(), JacobiDrafter()]
        self._network = network
        if network and manifest.draft:
            self._auto += [network.name] * manifest.draft.pays
            drafters.append(network)
        if type(network) is ModelDrafter:
            drafters += [TrimmedDrafter(network.passes), PhraseDrafter()]
        self.drafters: dict[str, Drafter] = {drafter.name: drafter for drafter in drafters}
        self._forced = ForcedDrafter()
        self._learning = [drafter for drafter in drafters if isinstance(drafter, LearningDrafter)]
        self._owner = f"{manifest.files[TOKENIZER].sha256} {vocabulary}"
        self._start: dict[str, Arrays] = {}

    def choose(self, wanted: object, options: Options) -> list[Drafter]:
        auto = [self.drafters[name] for name in self._auto if name in self.drafters]
        named = {"auto": auto[-1:] if options.verify != "keyed" else auto, "off": []}
        named |= {name: [own] for name, own in self.drafters.items()}
        named |= {"model": [self._network]} if self._network else {}
        chosen: dict[str, Drafter] = {}
        for item in wanted if isinstance(wanted, list | tuple) else [wanted]:
            if isinstance(item, Drafter):
                drafters = [item]
            elif isinstance(item, str):
                if item in ABSENT and item not in named:
                    raise ForetreeError(f"drafter {item!r}: {ABSENT[item]}")
                drafters = named[choice("drafter", item, named)]
            else:
                raise ForetreeError(f"a drafter must be a name or a foretree.Drafter, not {brief(item)}")
            for drafter in drafters:
                if chosen.setdefault(drafter.name, drafter) is not drafter:
                    raise ForetreeError(f"two drafters are named {drafter.name!r}")
        if sum(isinstance(drafter, ModelDrafter) for drafter in chosen.values()) > 1:
            raise ForetreeError("the drafters 'model' and 'trimmed' are the same draft model: choose one")
        if options.verify != "keyed":
            _require_exact(options.verify, list(chosen.values()))
        elif chosen and options.constrained:
            chosen.setdefault(self._forced.name, self._forced)
        return list(chosen.values())

    def reset(self) -> None:
        for drafter in self.drafters.values():
            drafter.reset()
        for drafter in self._learning:
            if drafter.name in self._start:
                drafter.restore(self._start[drafter.name])

    def start_from(self, path: Path) -> None:
        """Now, and after every reset."""
        with read_archive(path, "drafter state", self._owner) as arrays:
            start: dict[str, dict[str, object]] = {}
            for key in filter(lambda key: "/" in key, arrays):
                drafter, _, name = key.partition("/")
                start.setdefault(drafter, {})[name] = arrays[key]
            self._start = start  # type: ignore[assignment]
            self.reset()

    def save(self, path: Path) -> None:
        arrays = [(f"{own.name}/{name}", array) for own in self._learning for name, array in own.state().items()]
        write_archive(path, "drafter state", self._owner, arrays)


def _require_exact(rule: str, drafters: list[Drafter]) -> None:
    if len(drafters) > 1:
        names = " and ".join(repr(drafter.name) for drafter in drafters)
        raise ForetreeError(
            f"verify={rule!r} is not exact on a tree merged from {names}: choose one drafter, or verify='keyed'"
        )
    for drafter in drafters:
        if type(drafter).logits is Drafter.logits:
            raise ForetreeError(
                f"verify={rule!r} is not exact with the drafter {drafter.name!r}, which has no logits to draw from: "
                "choose 'model' or 'ngram', or verify='keyed'"
            )

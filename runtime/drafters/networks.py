"""Makes the drafters for whatever a bundle was exported with."""

from collections.abc import Callable

from foretree.runtime.decoder import Decoder
from foretree.runtime.drafters.bridge import Bridge, ReducedBridge, TokenizerBridge
from foretree.runtime.drafters.eagle import EagleDrafter
from foretree.runtime.drafters.early_exit import EarlyExitDrafter
from foretree.runtime.drafters.medusa import MedusaDrafter
from foretree.runtime.drafters.mlp import MlpDrafter
from foretree.runtime.drafters.model import ModelDrafter, open_passes
from foretree.runtime.drafters.network import NetworkDrafter, Setting
from foretree.runtime.drafters.pard import PardDrafter
from foretree.runtime.drafters.skipping import SkipDrafter
from foretree.runtime.engines.base import Engine
from foretree.runtime.noise import Noise, TranslatedNoise

KINDS: dict[str, Callable[[Setting], NetworkDrafter]] = {
    "model": lambda setting: ModelDrafter(open_passes(setting)),
    "pard": PardDrafter,
    "eagle": EagleDrafter,
    "eagle3": EagleDrafter,
    "medusa": MedusaDrafter,
    "mlp": MlpDrafter,
    "skip": SkipDrafter,
    "exit": EarlyExitDrafter,
}


def open_network(engine: Engine, target: Decoder, noise: Noise) -> NetworkDrafter | None:
    folder, manifest = engine.bundle.folder, engine.bundle.manifest
    if (facts := manifest.draft) is None:
        return None
    vocabularies = target.facts.vocabulary, facts.vocabulary
    bridge = Bridge(*vocabularies)
    if manifest.bridge:
        reduced = (TokenizerBridge if facts.kind == "model" else ReducedBridge)(*vocabularies, folder / manifest.bridge)
        bridge, noise = reduced, TranslatedNoise(engine, len(target.lanes), noise, reduced.to_target)
    return KINDS[facts.kind](Setting(engine, facts, target, noise, bridge))

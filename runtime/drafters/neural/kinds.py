"""Makes the neural drafter that a bundle was exported with."""

from collections.abc import Callable

from foretree.runtime.drafters.neural.assistant import AssistantDrafter
from foretree.runtime.drafters.neural.base import DraftContext, NeuralDrafter
from foretree.runtime.drafters.neural.block import DFlashDrafter, DSparkDrafter
from foretree.runtime.drafters.neural.draft_model import ModelDrafter, open_draft_model
from foretree.runtime.drafters.neural.eagle import EagleDrafter
from foretree.runtime.drafters.neural.early_exit import EarlyExitDrafter
from foretree.runtime.drafters.neural.medusa import MedusaDrafter
from foretree.runtime.drafters.neural.mlp import MlpDrafter
from foretree.runtime.drafters.neural.pard import PardDrafter
from foretree.runtime.drafters.neural.skipping import SkipDrafter
from foretree.runtime.drafters.neural.vocabulary import ReducedVocabularyMap, TokenizerMap, VocabularyMap
from foretree.runtime.engines.base import Engine
from foretree.runtime.execution.runner import ModelRunner
from foretree.runtime.sampling.noise import Noise, TranslatedNoise

KINDS: dict[str, Callable[[DraftContext], NeuralDrafter]] = {
    "model": lambda context: ModelDrafter(open_draft_model(context)),
    "pard": PardDrafter,
    "eagle": EagleDrafter,
    "eagle3": EagleDrafter,
    "mtp": EagleDrafter,
    "assistant": AssistantDrafter,
    "dflash": DFlashDrafter,
    "dspark": DSparkDrafter,
    "medusa": MedusaDrafter,
    "mlp": MlpDrafter,
    "skip": SkipDrafter,
    "exit": EarlyExitDrafter,
}


def open_neural_drafter(engine: Engine, target: ModelRunner, noise: Noise) -> NeuralDrafter | None:
    folder, manifest = engine.bundle.folder, engine.bundle.manifest
    if (spec := manifest.draft) is None:
        return None
    vocabularies = target.spec.vocabulary, spec.vocabulary
    mapping = VocabularyMap(*vocabularies)
    if manifest.vocabulary_map:
        kind = TokenizerMap if spec.kind == "model" else ReducedVocabularyMap
        mapping = reduced = kind(*vocabularies, folder / manifest.vocabulary_map)
        noise = TranslatedNoise(engine, len(target.kv_cache.sequences), noise, reduced.to_target)
    return KINDS[spec.kind](DraftContext(engine, spec, target, noise, mapping))

"""A checkpoint's way of turning a picture into tiles and tokens."""

from typing import Any

from tokenizers import Tokenizer

from foretree.export.checkpoint.files import Checkpoint
from foretree.runtime.bundle.pictures import Pictures
from foretree.runtime.errors import ForetreeError

PLACEHOLDER, BOUNDARY, OVERVIEW = "<image>", "<fake_token_around_image>", "<global-img>"
# transformers' values for what a checkpoint leaves out.
DEFAULTS = {
    "size": {"longest_edge": 1456},
    "max_image_size": {"longest_edge": 364},
    "resample": 1,
    "rescale_factor": 1 / 255,
    "image_mean": 0.5,
    "image_std": 0.5,
    "do_resize": True,
    "do_rescale": True,
    "do_normalize": True,
    "do_image_splitting": True,
}


def read_picture_settings(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Pictures:
    # Since version 5, transformers saves these inside the processor's file.
    stated = checkpoint.read_json("processor_config.json").get("image_processor")
    stated = stated or checkpoint.read_json("preprocessor_config.json")
    if not stated:
        raise ForetreeError(f"{checkpoint.source} has no preprocessor_config.json, which says how it takes pictures")
    special = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    if missing := [token for token in (PLACEHOLDER, BOUNDARY) if token not in special]:
        raise ForetreeError(f"the tokenizer of {checkpoint.source} lacks the special token {missing[0]}")
    if (wanted := checkpoint.config.get("image_token_id", special[PLACEHOLDER])) != special[PLACEHOLDER]:
        raise ForetreeError(f"image_token_id of {checkpoint.source} is {wanted}, which is not the id of {PLACEHOLDER}")
    try:
        return _settings(
            DEFAULTS | {key: value for key, value in stated.items() if value is not None}, checkpoint.config
        )
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise ForetreeError(f"the picture settings of {checkpoint.source} cannot be used ({reason})") from error


def _settings(stated: dict[str, Any], config: dict[str, Any]) -> Pictures:
    vision, tile = config["vision_config"], stated["max_image_size"]["longest_edge"]
    patch = vision.get("patch_size", 32)
    if not stated["do_resize"]:
        raise ValueError("do_resize must be true")
    if tile != (side := vision.get("image_size", 224)):
        raise ValueError(f"max_image_size is {tile}, and the encoder's image_size is {side}")
    if tile % patch:
        raise ValueError(f"a tile of {tile} pixels is not made of whole patches of {patch}")
    return Pictures(
        longest_edge=stated["size"]["longest_edge"],
        tile=tile,
        patch=patch,
        splits=stated["do_image_splitting"],
        resample=stated["resample"],
        rescale=stated["rescale_factor"] if stated["do_rescale"] else 1,
        mean=_by_channel(stated["image_mean"] if stated["do_normalize"] else 0),
        std=_by_channel(stated["image_std"] if stated["do_normalize"] else 1),
        tile_tokens=(tile // patch // config.get("scale_factor", 2)) ** 2,
        placeholder=PLACEHOLDER,
        boundary=BOUNDARY,
        overview=OVERVIEW,
    )


def _by_channel(value: Any) -> Any:
    return value if isinstance(value, list) else [value] * 3

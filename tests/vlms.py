"""A tiny random Idefics3, its processor, and pictures to show it."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

import support
from foretree.export.checkpoint.pictures import BOUNDARY, OVERVIEW, PLACEHOLDER

VOCABULARY = 320
TILE, PATCH, TILE_TOKENS = 16, 4, 4
# Like SmolVLM's, it drops a content that is not a list, and looks at the first part.
TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role | capitalize }}"
    "{{ ':' if message.content[0].type == 'image' else ': ' }}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|end|>\n"
    "{% endfor %}{{ '<|turn|>Assistant:' if add_generation_prompt }}"
)


def processor(longest_edge=3 * TILE, tile=TILE, **changes):
    tokenizer = support.tiny_tokenizer()
    names = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    tokenizer.add_tokens([PLACEHOLDER, BOUNDARY, OVERVIEW, *names], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    settings = {"size": {"longest_edge": longest_edge}, "max_image_size": {"longest_edge": tile}}
    settings |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
    return transformers.Idefics3Processor(
        Idefics3ImageProcessorPil(**settings | changes), tokenizer, TILE_TOKENS, TEMPLATE
    )


def tiny_models():
    """The model, and a draft for it that knows only text."""
    text = support.tiny_model(vocab_size=VOCABULARY)
    vision = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=text.config.to_dict(),
        vision_config=vision | {"image_size": TILE, "patch_size": PATCH},
        image_token_id=processor().image_token_id,
        pad_token_id=None,
    )
    model = transformers.Idefics3ForConditionalGeneration(config).eval().requires_grad_(False)
    model.model.text_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    for parameter in model.model.vision_model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model, support.blurred(text)


def noise(width=50, height=30, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(saved(image)).decode()}"


def user(*parts):
    """Strings are text, dicts are parts, and all else is a picture."""

    def part_of(given):
        return {"type": "text", "text": given} if isinstance(given, str) else {"type": "image", "image": given}

    return {"role": "user", "content": [part if isinstance(part, dict) else part_of(part) for part in parts]}


def inputs_of(processor, messages, return_tensors="np", **options):
    """What transformers feeds its model, for messages that hold PIL images."""
    images = [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=text, images=images or None, return_tensors=return_tensors, **options)

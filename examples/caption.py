"""Captions pictures with a model such as SmolVLM: python caption.py BUNDLE PICTURE..."""

import sys

import foretree

with foretree.load(sys.argv[1]) as model:
    for path in sys.argv[2:]:
        picture = {"type": "image", "image": path, "detail": "low"}
        question = {"type": "text", "text": "Describe this picture in one sentence."}
        result = model.generate([{"role": "user", "content": [picture, question]}], max_tokens=60)
        print(f"{path}: {result.content.strip()}")

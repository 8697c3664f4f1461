"""Embeds a bundle in an application: python embed.py BUNDLE"""

import sys

import foretree

with foretree.load(sys.argv[1], context=2048) as model:
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    for chunk in model.stream(messages, max_tokens=64):
        print(chunk.text, end="", flush=True)
    print(f"\n[{chunk.stats.accepted} tokens were guessed, in {chunk.stats.rounds} rounds]")

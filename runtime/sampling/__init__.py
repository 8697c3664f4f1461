"""From logits to tokens: the sampler, its noise, grammars, and verifying a tree."""

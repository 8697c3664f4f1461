"""A PEFT LoRA adapter: what its files hold, and merging that into the base model."""

"""PEFT LoRA adapters: their files, and the projections that take them."""

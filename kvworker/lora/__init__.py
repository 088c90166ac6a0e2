"""A worker's LoRA adapters: their files, the copies in host memory, and loading them into slots."""

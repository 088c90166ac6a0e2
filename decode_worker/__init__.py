"""Decode: receiving a sequence's KV, and generating its tokens in a continuous batch.

Any worker runs this for the sequences that it decodes, so it imports nothing above `kvtransfer`.

- `policy`: which sequences to take in, how far prompts may slow them, and whom to preempt.
- `pacing`: that time for prompts, under adaptive placement.
- `incoming`: a sequence's way from reserved blocks to its first step here.
- `receiving`: pulls its KV, and writes it to those blocks.
"""

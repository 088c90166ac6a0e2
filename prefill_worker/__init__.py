"""Prefill: computing a prompt's KV, and sending it to the worker that will decode.

Any worker runs this for the prompts that it is given, so it imports nothing above `kvtransfer`.

- `policy`: which prompt is next, and chunked prefill.
- `loading`: a prompt's wait for its prefix, from a lower tier or from another worker's cache.
- `sending`: streams the KV out, each chunk's as its step ends. A migration uses it too.
"""

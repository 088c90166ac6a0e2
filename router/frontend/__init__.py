"""The API servers: OpenAI's and Anthropic's APIs over HTTP, kvrelay's over gRPC, and the live page.

`server` serves both ports. The rest translate calls for `router.router`, and may import anything in `router`.
"""

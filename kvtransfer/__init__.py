"""KV transfer between workers. It may import `kvengine` and `kvrelay`.

`transfer` has the rules, and `transport` the links to other workers, whose two ends are `incoming` and
`outgoing`. They share an `arena` of staging `slots`. A transfer backend is a file in `backends/`.
What is sent, and when, is in `prefill_worker.sending`.
"""

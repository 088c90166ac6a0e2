"""The bytes of the KV tiers below the device. `kvengine.cache.tiers` decides what goes where.

- `start`: readies them, when a worker starts.
- `copies`: runs the copies that the scheduler orders, on all of a worker's ranks.
- `store`: one rank's part of them.
- `host` and `disk`: the two tiers.
"""

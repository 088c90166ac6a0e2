"""A KV pool with a transport and no model, in the test's own event loop."""

from unittest.mock import patch

from kvbench.engine.pool import Pool
from kvengine.models.config import read_config
from kvengine.models.spec import spec_of
from kvplan.costs.shapes import model_folder
from kvrelay.network import Network
from kvrelay.settings import Settings
from kvtransfer.backends.base import Endpoint
from kvtransfer.transport import Transport

SETTINGS = Settings(model="smollm2-135m", port=0)
NETWORK = Network(SETTINGS)
TOKENS = 2000  # 46 MB: many more pieces than a link has slots, except between GPUs.


class Peer:
    async def start(self, stack, name, seed, tokens=TOKENS, network=NETWORK):
        with model_folder(SETTINGS.model) as folder:
            self.pool = Pool(SETTINGS, spec_of(read_config(folder)), tokens)
        # Or drawing its noise is most of a test.
        with patch("kvbench.engine.pool._PIECE_BYTES", min(2 << 20, tokens << 15)):
            self.pool.fill(seed)
        self.server, self.source = network.server(), self.pool.send
        self.local = Endpoint(self.pool.store.device, "127.0.0.1", network)
        self.transport = Transport(self.server, self.local, name)
        self.transport.offer(lambda *request: self.source(*request))
        self.address = network.bind(self.server, "127.0.0.1", 0, "")
        await self.server.start()
        stack.push_async_callback(self.transport.close)
        stack.push_async_callback(self.server.stop, None)
        return self


def slots_in_use(local):
    return sum(part.used for part in local.arena.parts.values())

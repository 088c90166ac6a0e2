// The summary, the pools and the transfers between them.

import { byId, fill, fromTemplate } from "./dom.js";
import { UNKNOWN, bytes, count, percent, rounded } from "./format.js";

const total = (workers, field) => workers.reduce((sum, worker) => sum + worker[field], 0);

class Pool {
  #section;
  // By worker id. Rows are kept and updated, so that an id can be selected and copied.
  #rows = new Map();

  constructor(role, id = role) {
    this.role = role;
    this.#section = byId(id);
    this.#section.append(fromTemplate("sources-template"));
  }

  /** `workers` is undefined if they are not known. */
  show(workers) {
    const heading = workers && `${workers.length || "no"} worker${workers.length === 1 ? "" : "s"}`;
    fill(this.#section, { count: heading ?? "" });
    this.#showWorkers(workers ?? []);
    this.#showSources(workers ?? []);
  }

  #showWorkers(workers) {
    for (const [id, row] of this.#rows) {
      if (!workers.some((worker) => worker.id === id)) {
        row.remove();
        this.#rows.delete(id);
      }
    }
    for (const worker of workers) {
      if (!this.#rows.has(worker.id)) {
        this.#rows.set(worker.id, fromTemplate("worker-template").firstElementChild);
        this.#section.querySelector(".workers").append(this.#rows.get(worker.id));
      }
      showWorker(this.#rows.get(worker.id), worker);
    }
  }

  /** For each pool apart: a transferred prompt counts in both, so a sum over the cluster would mislead. */
  #showSources(workers) {
    const sources = this.#section.querySelector(".sources");
    sources.hidden = !workers.length;
    ["computed", "cached", "from_host", "from_disk", "from_peer", "received"].forEach((source, index) => {
      const tokens = total(workers, `prompt_tokens_${source}`);
      fill(sources, { [source]: count(tokens) });
      sources.querySelector(".shares").children[index].style.flexGrow = tokens;
    });
  }
}

function showWorker(row, worker) {
  fill(row, {
    id: worker.id,
    device: worker.device,
    state: worker.state === "ready" ? "" : worker.state,
    blocks: `${count(worker.kv_blocks_used)} of ${count(worker.kv_blocks_total)} blocks`,
    running: count(worker.running),
    waiting: count(worker.waiting),
    batch: rounded(worker.batch_size),
    utilization: percent(worker.utilization),
    bandwidth: `${bytes(worker.bandwidth_bytes_per_second)}/s`,
  });
  row.querySelector("meter").value = worker.kv_blocks_used / worker.kv_blocks_total || 0;
}

const pools = [new Pool("prefill"), new Pool("decode"), new Pool("throughput", "throughput-pool")];

/** `status` is the body of /status, or null if it may not be read. */
export function showStatus(status) {
  for (const pool of pools) pool.show(status?.workers.filter((worker) => worker.current_role === pool.role));
  byId("throughput-pool").hidden = !status?.workers.some((worker) => worker.current_role === "throughput");
  if (!status) {
    fill(byId("summary"), { requests: UNKNOWN, queued: UNKNOWN, placement: UNKNOWN });
    fill(byId("transfers"), { transport: UNKNOWN });
    return;
  }
  const { requests, queued, placement, workers } = status;
  const transports = new Set(workers.flatMap((worker) => worker.kv_transport.split(",")).filter(Boolean));
  fill(byId("summary"), { requests: count(requests), queued: count(queued), placement });
  fill(byId("transfers"), { transport: [...transports].join(", ") || UNKNOWN });
}

/** The router's own total, since a sum over the workers would fall when one left. */
export function showTransferred(kvBytes) {
  fill(byId("transfers"), { transferred: kvBytes === undefined ? UNKNOWN : bytes(kvBytes) });
}

export function showRates({ tokens, kvBytes } = {}) {
  fill(byId("summary"), { tokens: rounded(tokens) });
  fill(byId("transfers"), { rate: rounded(kvBytes / 1e6) });
  byId("transfers").classList.toggle("active", kvBytes > 0);
}

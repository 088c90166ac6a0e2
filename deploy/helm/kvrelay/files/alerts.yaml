# A Prometheus rule file. The chart puts each release's own labels in place of the job's.
# docs/runbook.md has an entry for each alert.
groups:
  - name: kvrelay
    rules:
      - alert: KvrelayNoRouter
        expr: absent(up{job="kvrelay"}) or max by (namespace, job) (up{job="kvrelay"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router of {{ $labels.job }} answers.

      - alert: KvrelayNoWorker
        expr: >-
          max by (namespace, job) (up{job="kvrelay"}) == 1
          unless count by (namespace, job) (kvrelay:worker_kv_blocks{job="kvrelay"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The routers of {{ $labels.job }} have no worker.

      - alert: KvrelayRequestsFailing
        expr: >-
          sum by (namespace, job) (rate(kvrelay:request_failures_total{job="kvrelay",code=~"unavailable|aborted|internal|resource_exhausted"}[5m]))
          > 0.01 * sum by (namespace, job) (rate(vllm:request_success_total{job="kvrelay"}[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} fails or refuses more than one request for each hundred that it serves."

      - alert: KvrelayPoolTooSmall
        expr: >-
          max by (namespace, job, role) (kvrelay:pool_demand_running{job="kvrelay"})
          + sum by (namespace, job, role) (kvrelay:pool_demand_queued{job="kvrelay"})
          > count by (namespace, job, role) (max by (namespace, job, role, worker) (kvrelay:worker_kv_blocks{job="kvrelay"}))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} pool of {{ $labels.job }} needs {{ $value | humanize }} workers, and has fewer.

      - alert: KvrelayPoolGone
        expr: >-
          count by (namespace, job, role) (max_over_time(kvrelay:worker_kv_blocks{job="kvrelay"}[6h]))
          unless count by (namespace, job, role) (kvrelay:worker_kv_blocks{job="kvrelay"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} pool of {{ $labels.job }} has lost all its workers.

      - alert: KvrelayWorkersLost
        expr: sum by (namespace, job) (increase(kvrelay:failovers_total{job="kvrelay"}[15m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Requests to {{ $labels.job }} keep losing their workers.

      - alert: KvrelayKvPoolFull
        expr: max by (namespace, job, role, worker) (rate(vllm:num_preemptions_total{job="kvrelay"}[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} keeps preempting sequences for lack of KV blocks."

      - alert: KvrelaySlowTransfers
        expr: >-
          histogram_quantile(0.9, sum by (namespace, job, le) (rate(kvrelay:request_transfer_time_seconds_bucket{job="kvrelay"}[5m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: In {{ $labels.job }}, a tenth of second tokens wait over a second for their KV.

# Prometheus alert rules. They expect the scrape job to be named draftline.
groups:
  - name: draftline
    rules:
      - alert: DraftlineDown
        expr: up{job="draftline"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped, so its launcher has ended or is out of reach"

      - alert: DraftlineNotReady
        expr: draftline_ready == 0
        for: 20m # A first start downloads weights and compiles kernels.
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is not ready; its log names the phase that it is in"

      - alert: DraftlineRestarted
        expr: increase(draftline_restarts_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} restarted; look for `restarting` in its log"

      - alert: DraftlineServerFaults
        expr: sum by (instance, route) (increase(draftline_requests_total{outcome="server_fault"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Requests to {{ $labels.route }} on {{ $labels.instance }} failed; look for `server_fault` in its log"

      - alert: DraftlineOverloaded
        expr: |
          sum by (instance) (rate(draftline_requests_total{layer!="stage", route!="/health", outcome="overloaded"}[5m]))
            / sum by (instance) (rate(draftline_requests_total{layer!="stage", route!="/health"}[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} turns away {{ $value | humanizePercentage }} of its requests; add replicas"

      - alert: DraftlineSlowQueue
        expr: histogram_quantile(0.95, sum by (instance, le) (rate(draftline_queue_seconds_bucket[5m]))) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One request in 20 waits over 5 s to start on {{ $labels.instance }}"

      - alert: DraftlineStalled
        expr: draftline_running_sequences > 0 and rate(draftline_generated_tokens_total[2m]) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has running sequences, but generates nothing"

      - alert: DraftlinePreempting
        expr: rate(draftline_preemptions_total[5m]) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The KV pool of {{ $labels.instance }} is too small; raise engine.kv_cache_gib"

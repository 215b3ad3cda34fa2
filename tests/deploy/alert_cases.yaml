# For `promtool test rules`. In each case the instance "bad" must alert, and "good" must not.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - name: down
    interval: 1m
    input_series:
      - { series: 'up{job="draftline", instance="bad"}', values: 1 0x5 }
      - { series: 'up{job="draftline", instance="good"}', values: 1x3 0 1 }
      - { series: 'up{job="other", instance="good"}', values: 0x5 }
    alert_rule_test:
      - alertname: DraftlineDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, job: draftline, instance: bad }
            exp_annotations: { summary: "bad cannot be scraped, so its launcher has ended or is out of reach" }

  - name: a long start is no fault, but an endless one is
    interval: 1m
    input_series:
      - { series: 'draftline_ready{instance="bad"}', values: 0x25 }
      - { series: 'draftline_ready{instance="good"}', values: 1x9 0x15 }
    alert_rule_test:
      - alertname: DraftlineNotReady
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad }
            exp_annotations: { summary: "bad is not ready; its log names the phase that it is in" }

  - name: a restart alerts for a while, and a new launcher does not
    interval: 1m
    input_series:
      - { series: 'draftline_restarts_total{instance="bad"}', values: 0x4 1x30 }
      - { series: 'draftline_restarts_total{instance="good"}', values: 3x4 0x30 }
    alert_rule_test:
      - alertname: DraftlineRestarted
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations: { summary: "bad restarted; look for `restarting` in its log" }
      - { alertname: DraftlineRestarted, eval_time: 25m, exp_alerts: [] }

  - name: one fault alerts, and refusals do not
    interval: 1m
    input_series:
      - { series: 'draftline_requests_total{instance="bad", route="/tokenize", outcome="server_fault"}', values: 0x4 1x5 }
      - { series: 'draftline_requests_total{instance="good", route="/tokenize", outcome="server_fault"}', values: 0x9 }
      - { series: 'draftline_requests_total{instance="good", route="/tokenize", outcome="refused"}', values: 0+50x9 }
    alert_rule_test:
      - alertname: DraftlineServerFaults
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad, route: /tokenize }
            exp_annotations: { summary: "Requests to /tokenize on bad failed; look for `server_fault` in its log" }

  - name: probes and an ensemble's steps count neither for overload nor against it
    interval: 1m
    input_series:
      - { series: 'draftline_requests_total{instance="bad", layer="triton", outcome="overloaded"}', values: 0+10x15 }
      - { series: 'draftline_requests_total{instance="bad", layer="triton", outcome="answered"}', values: 0+90x15 }
      - { series: 'draftline_requests_total{instance="bad", layer="stage", outcome="answered"}', values: 0+400x15 }
      - { series: 'draftline_requests_total{instance="good", layer="triton", outcome="overloaded"}', values: 0+1x15 }
      - { series: 'draftline_requests_total{instance="good", layer="triton", outcome="answered"}', values: 0+99x15 }
      - { series: 'draftline_requests_total{instance="good", route="/health", outcome="overloaded"}', values: 0+60x15 }
    alert_rule_test:
      - alertname: DraftlineOverloaded
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad }
            exp_annotations: { summary: "bad turns away 10% of its requests; add replicas" }

  - name: slow queue
    interval: 1m
    input_series:
      - { series: 'draftline_queue_seconds_bucket{instance="bad", le="5.0"}', values: 0+90x20 }
      - { series: 'draftline_queue_seconds_bucket{instance="bad", le="10.0"}', values: 0+100x20 }
      - { series: 'draftline_queue_seconds_bucket{instance="bad", le="+Inf"}', values: 0+100x20 }
      - { series: 'draftline_queue_seconds_bucket{instance="good", le="5.0"}', values: 0+99x20 }
      - { series: 'draftline_queue_seconds_bucket{instance="good", le="10.0"}', values: 0+100x20 }
      - { series: 'draftline_queue_seconds_bucket{instance="good", le="+Inf"}', values: 0+100x20 }
    alert_rule_test:
      - alertname: DraftlineSlowQueue
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations: { summary: "One request in 20 waits over 5 s to start on bad" }

  - name: idle is not stalled
    interval: 30s
    input_series:
      - { series: 'draftline_running_sequences{instance="bad"}', values: 4x20 }
      - { series: 'draftline_generated_tokens_total{instance="bad"}', values: 500x20 }
      - { series: 'draftline_running_sequences{instance="good"}', values: 0x20 }
      - { series: 'draftline_generated_tokens_total{instance="good"}', values: 500x20 }
    alert_rule_test:
      - alertname: DraftlineStalled
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad }
            exp_annotations: { summary: "bad has running sequences, but generates nothing" }

  - name: a burst of preemptions passes
    interval: 1m
    input_series:
      - { series: 'draftline_preemptions_total{instance="bad"}', values: 0+12x25 }
      - { series: 'draftline_preemptions_total{instance="good"}', values: 0x17 200x7 }
    alert_rule_test:
      - alertname: DraftlinePreempting
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations: { summary: "The KV pool of bad is too small; raise engine.kv_cache_gib" }

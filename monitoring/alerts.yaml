# Prometheus alert rules for a scrape job named `specdec`. docs/deployment.md says how to set them up.
groups:
  - name: specdec
    rules:
      - alert: SpecdecDown
        expr: up{job="specdec"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gives no metrics. Check the server, and that Prometheus sends the API key."

      - alert: SpecdecNoVerifier
        expr: specdec_verifiers == 0
        for: 5m  # a large model takes minutes to load again
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has no verifier. Run `serve status`."

      - alert: SpecdecServerErrors
        # All but the replies that ended well, and the clients' own mistakes.
        expr: |
          sum by (instance) (rate(specdec_requests_total{status=~".+Error", status!~"(InvalidRequest|UploadTimeout|Authentication|UnknownModel|RequestTooLarge|QueueFull)Error"}[5m]))
            / sum by (instance) (rate(specdec_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 2% of the requests to {{ $labels.instance }} fail. The log's `reason=` says why."

      - alert: SpecdecShedsRequests
        expr: sum by (instance) (rate(specdec_requests_total{status="QueueFullError"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} answers 429. Add replicas, or raise max_queued_requests or max_buffered_bytes."

      - alert: SpecdecCacheFull
        expr: specdec_cache_use_ratio > 0.9 and specdec_waiting_sequences > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model }} wait for KV pages. Add replicas, or raise cache_tokens."

      - alert: SpecdecSlowFirstToken
        expr: histogram_quantile(0.95, sum by (instance, model, le) (rate(specdec_first_token_seconds_bucket[10m]))) > 30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One request in twenty for {{ $labels.model }} waits over 30 s for its first token."

      - alert: SpecdecVerifiersLost
        expr: increase(specdec_moved_sequences_total[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: "Streams of {{ $labels.model }} had to leave a verifier. Unless it was scaled away, see why it ended."

      - alert: SpecdecDraftsRejected
        expr: |
          sum by (instance, model) (rate(specdec_accepted_tokens_total{source="drafter", depth="1"}[30m]))
            / sum by (instance, model) (rate(specdec_drafted_tokens_total{source="drafter", depth="1"}[30m])) < 0.1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "The drafter of {{ $labels.model }} is seldom right. It may be the wrong one."

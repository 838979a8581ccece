groups:
  - name: viking-ray
    rules:
      - alert: VikingRayDown
        expr: up{job="viking-ray"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No gateway of {{ $labels.instance }} answers."}
      - alert: VikingRayNotReady
        expr: openviking_service_readiness == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Storage, the catalog or a group of shards is down. GET /ready says which."}
      - alert: VikingRaySupervisorSilent
        expr: time() - viking_ray_gathered_timestamp_seconds > 60
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The supervisor has stopped. The figures are old, and no lost replica is replaced."}
      - alert: VikingRayRequestsFail
        expr: >-
          sum by (instance) (rate(openviking_http_requests_total{status=~"500|503"}[5m]))
          / sum by (instance) (rate(openviking_http_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 5% of requests fail. The log has each one."}
      - alert: VikingRayFindIsSlow
        expr: >-
          histogram_quantile(0.99, sum by (instance, le)
          (rate(openviking_http_request_duration_seconds_bucket{route="/api/v1/search/find"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One find in a hundred takes over a second. The dashboard shows in which stage."}
      - alert: VikingRayComponentUnhealthy
        expr: openviking_component_health{component=~"models|queue"} == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The part {{ $labels.component }} is unhealthy. `viking-ray status` says why."}
      - alert: VikingRayWorkIsStuck
        expr: openviking_queue_pending > 0 and changes(openviking_queue_pending[15m]) == 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Nothing leaves the {{ $labels.queue }} queue. Check its model, and the token budget."}
      - alert: VikingRayTasksFail
        expr: delta(openviking_task_failed[15m]) > 0
        labels: {severity: info}
        annotations: {summary: "A task has failed. GET /api/v1/tasks?status=failed says why."}
      - alert: VikingRayShardLags
        expr: viking_ray_shard_lag_seconds > 60
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A replica of group {{ $labels.group }} is behind the log, and queries of what changed wait."}
      - alert: VikingRayStorageFails
        expr: sum by (instance, kind) (rate(viking_ray_storage_errors_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Storage keeps failing {{ $labels.kind }} requests."}

# A plain Prometheus rule file. The chart narrows each job matcher to its own release.
groups:
  - name: prefix-router
    rules:
      - alert: PrefixRouterClassMissesObjective
        # The wait is longer than the window, so one bad minute does not fire it.
        expr: |
          (
               sum by (namespace, job, class) (rate(prefix_router_objective_requests_total{job!="",result="met"}[10m]))
             / sum by (namespace, job, class) (rate(prefix_router_objective_requests_total{job!=""}[10m])) < 0.9
            or sum by (namespace, job, class) (rate(prefix_router_objective_tokens_total{job!="",result="met"}[10m]))
             / sum by (namespace, job, class) (rate(prefix_router_objective_tokens_total{job!=""}[10m])) < 0.9
          )
          and sum by (namespace, job, class) (increase(prefix_router_objective_requests_total{job!=""}[10m])) >= 30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Attainment in class {{ $labels.class }} is {{ $value | humanizePercentage }}.
          description: The status page says which part is missed. Add vLLM pods, or loosen an objective that even an idle pod misses.

      - alert: PrefixRouterTenantMissesObjective
        # For a tenant whom its class's average hides.
        expr: |
          (
               sum by (namespace, job, class, tenant) (rate(prefix_router_objective_requests_total{job!="",result="met"}[10m]))
             / sum by (namespace, job, class, tenant) (rate(prefix_router_objective_requests_total{job!=""}[10m])) < 0.9
            or sum by (namespace, job, class, tenant) (rate(prefix_router_objective_tokens_total{job!="",result="met"}[10m]))
             / sum by (namespace, job, class, tenant) (rate(prefix_router_objective_tokens_total{job!=""}[10m])) < 0.9
          )
          and sum by (namespace, job, class, tenant) (increase(prefix_router_objective_requests_total{job!=""}[10m])) >= 30
          unless on (namespace, job, class) ALERTS{alertname="PrefixRouterClassMissesObjective"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Attainment of {{ $labels.tenant }} in class {{ $labels.class }} is {{ $value | humanizePercentage }}.
          description: Its class as a whole is served well. The tenant may be sending more than its share, or need more weight.

      - alert: PrefixRouterLongWait
        # Attainment counts only requests that have ended, and patient clients' may not.
        expr: |
          max by (namespace, job, class) (prefix_router_class_longest_wait_seconds{job!=""}) > 300
          and on (namespace, job) max by (namespace, job) (prefix_router_ready_pods{job!=""}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A request of class {{ $labels.class }} has waited for {{ $value | humanizeDuration }}.
          description: The pool has been too small for its traffic for some time. Add vLLM pods, or give the class a refuse_after.

      - alert: PrefixRouterLedgerDrift
        # The floor on traffic keeps a few requests from deciding.
        expr: |
          (
              sum by (namespace, job, endpoint) (rate(prefix_router_pod_false_hit_tokens_total{job!=""}[10m]))
            + sum by (namespace, job, endpoint) (rate(prefix_router_pod_false_miss_tokens_total{job!=""}[10m]))
          )
          / (sum by (namespace, job, endpoint) (rate(prefix_router_pod_checked_prompt_tokens_total{job!=""}[10m])) > 100)
          > 0.15
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The ledger of {{ $labels.endpoint }} is wrong about {{ $value | humanizePercentage }} of prompt tokens.
          description: Look for traffic that bypasses the router, a fixed ledgerTokens of the wrong size, or replicas that do not share.

      - alert: PrefixRouterDiscoveryStale
        expr: prefix_router_discovery_age_seconds{job!=""} > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not heard from the API server for {{ $value | humanizeDuration }}."
          description: It serves the pods that it last knew and will not see new ones. Its log gives the cause.

      - alert: PrefixRouterScrapeStale
        expr: |
          max by (namespace, job, endpoint) (
            prefix_router_pod_scrape_age_seconds{job!=""} > 60 and prefix_router_pod_up{job!=""} == 1
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The metrics of {{ $labels.endpoint }} cannot be read.
          description: Routing goes on from the router's own counts, blind to other traffic on the pod. Check its /metrics.

      - alert: PrefixRouterPodEjected
        # An ejection lasts seconds, so a scrape may never see the gauge.
        expr: max by (namespace, job, endpoint) (increase(prefix_router_pod_ejections_total{job!=""}[3m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.endpoint }} keeps being ejected for failing requests."
          description: Its traffic goes to the other pods. Read that pod's log.

      - alert: PrefixRouterEventLoopLag
        expr: |
          histogram_quantile(0.9, sum by (namespace, job, instance, le) (
            rate(prefix_router_event_loop_lag_seconds_bucket{job!=""}[5m])
          )) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of CPU, which delays every token."
          description: Remove any CPU limit, or add replicas.

      - alert: PrefixRouterLineFull
        expr: sum by (namespace, job) (rate(prefix_router_requests_total{job!="",outcome=~"line_full|buffer_full"}[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The router is refusing requests with 429.
          description: The waiting line, or the memory for request bodies, is full. The heaviest tenant is refused first. Limit its rate, or add vLLM pods.

      - alert: PrefixRouterConfigRefused
        expr: prefix_router_config_valid{job!=""} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has refused its file of classes and tenants."
          description: An earlier file is still in force, but a router that restarts will not come up. Its log gives the line and the cause.

      - alert: PrefixRouterRedisDown
        expr: prefix_router_redis_up{job!=""} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach Redis."
          description: It routes by its own traffic alone, which lowers the hit rate.

      - alert: PrefixRouterNoReadyPods
        # A pool that is scaled to zero is no fault until it costs a request.
        expr: |
          max by (namespace, job) (prefix_router_ready_pods{job!=""}) == 0
          and sum by (namespace, job) (rate(prefix_router_requests_total{job!="",outcome="no_pod"}[5m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The router is refusing requests because it has no pod.
          description: Its log says why. If the pool scales from zero, podWait must cover a pod's start.

      - alert: PrefixRouterPoolNotStarting
        # With a long podWait, clients may all give up before one is refused.
        expr: |
          max by (namespace, job) (prefix_router_ready_pods{job!=""}) == 0
          and sum by (namespace, job) (max_over_time(prefix_router_waiting_requests{job!=""}[5m])) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Requests have been waiting for a first pod for 15 minutes.
          description: Check the autoscaler, and the events of the vLLM pods.

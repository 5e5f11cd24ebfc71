# For promtool. In each test one router or pod is at fault, and the others must stay quiet.
rule_files: [../../deploy/helm/files/alerts.yaml]
tests:
  - name: MissesObjective
    interval: 1m
    input_series:
      - series: prefix_router_objective_requests_total{job="r",class="late",tenant="a",result="met"}
        values: 0+80x30
      - series: prefix_router_objective_requests_total{job="r",class="late",tenant="a",result="first_token"}
        values: 0+20x30
      - series: prefix_router_objective_tokens_total{job="r",class="late",tenant="a",result="met"}
        values: 0+950x30
      - series: prefix_router_objective_tokens_total{job="r",class="late",tenant="a",result="first_token"}
        values: 0+50x30
      - series: prefix_router_objective_requests_total{job="r",class="long-prompts",tenant="a",result="met"}
        values: 0+95x30
      - series: prefix_router_objective_requests_total{job="r",class="long-prompts",tenant="a",result="first_token"}
        values: 0+5x30
      - series: prefix_router_objective_tokens_total{job="r",class="long-prompts",tenant="a",result="met"}
        values: 0+600x30
      - series: prefix_router_objective_tokens_total{job="r",class="long-prompts",tenant="a",result="first_token"}
        values: 0+400x30
      - series: prefix_router_objective_requests_total{job="r",class="fine",tenant="big",result="met"}
        values: 0+1000x30
      - series: prefix_router_objective_requests_total{job="r",class="fine",tenant="big",result="first_token"}
        values: 0+0x30
      - series: prefix_router_objective_tokens_total{job="r",class="fine",tenant="big",result="met"}
        values: 0+9000x30
      - series: prefix_router_objective_tokens_total{job="r",class="fine",tenant="big",result="first_token"}
        values: 0+0x30
      - series: prefix_router_objective_requests_total{job="r",class="fine",tenant="small",result="met"}
        values: 0+5x30
      - series: prefix_router_objective_requests_total{job="r",class="fine",tenant="small",result="first_token"}
        values: 0+5x30
      - series: prefix_router_objective_tokens_total{job="r",class="fine",tenant="small",result="met"}
        values: 0+50x30
      - series: prefix_router_objective_tokens_total{job="r",class="fine",tenant="small",result="first_token"}
        values: 0+50x30
      - series: prefix_router_objective_requests_total{job="r",class="idle",tenant="a",result="met"}
        values: 0+0x30
      - series: prefix_router_objective_requests_total{job="r",class="idle",tenant="a",result="first_token"}
        values: 0+1x30
      - series: prefix_router_objective_tokens_total{job="r",class="idle",tenant="a",result="met"}
        values: 0+0x30
      - series: prefix_router_objective_tokens_total{job="r",class="idle",tenant="a",result="first_token"}
        values: 0+10x30
      - series: prefix_router_objective_requests_total{job="r",class="blip",tenant="a",result="met"}
        values: 0+100x30
      - series: prefix_router_objective_requests_total{job="r",class="blip",tenant="a",result="first_token"}
        values: 0x5 900x25
      - series: prefix_router_objective_tokens_total{job="r",class="blip",tenant="a",result="met"}
        values: 0+100x30
      - series: prefix_router_objective_tokens_total{job="r",class="blip",tenant="a",result="first_token"}
        values: 0x5 900x25
    alert_rule_test:
      - {alertname: PrefixRouterClassMissesObjective, eval_time: 14m, exp_alerts: []}
      - alertname: PrefixRouterClassMissesObjective
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, job: r, class: late}
            exp_annotations:
              summary: Attainment in class late is 80%.
              description: The status page says which part is missed. Add vLLM pods, or loosen an objective that even an idle pod misses.
          - exp_labels: {severity: warning, job: r, class: long-prompts}
            exp_annotations:
              summary: Attainment in class long-prompts is 60%.
              description: The status page says which part is missed. Add vLLM pods, or loosen an objective that even an idle pod misses.
      - alertname: PrefixRouterTenantMissesObjective
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, job: r, class: fine, tenant: small}
            exp_annotations:
              summary: Attainment of small in class fine is 50%.
              description: Its class as a whole is served well. The tenant may be sending more than its share, or need more weight.

  - name: LongWait
    interval: 1m
    input_series:
      - series: prefix_router_class_longest_wait_seconds{job="r",class="stuck"}
        values: 0+60x20
      - series: prefix_router_class_longest_wait_seconds{job="r",class="moving"}
        values: 100x20
      - series: prefix_router_ready_pods{job="r"}
        values: 2x20
      - series: prefix_router_class_longest_wait_seconds{job="from-zero",class="stuck"}
        values: 0+60x20
      - series: prefix_router_ready_pods{job="from-zero"}
        values: 0x20
    alert_rule_test:
      - {alertname: PrefixRouterLongWait, eval_time: 9m, exp_alerts: []}
      - alertname: PrefixRouterLongWait
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: r, class: stuck}
            exp_annotations:
              summary: A request of class stuck has waited for 12m 0s.
              description: The pool has been too small for its traffic for some time. Add vLLM pods, or give the class a refuse_after.

  - name: LedgerDrift
    interval: 1m
    input_series:
      - series: prefix_router_pod_checked_prompt_tokens_total{job="r",endpoint="drifting"}
        values: 0+60000x30
      - series: prefix_router_pod_false_hit_tokens_total{job="r",endpoint="drifting"}
        values: 0+6000x30
      - series: prefix_router_pod_false_miss_tokens_total{job="r",endpoint="drifting"}
        values: 0+6000x30
      - series: prefix_router_pod_checked_prompt_tokens_total{job="r",endpoint="right"}
        values: 0+60000x30
      - series: prefix_router_pod_false_hit_tokens_total{job="r",endpoint="right"}
        values: 0+600x30
      - series: prefix_router_pod_false_miss_tokens_total{job="r",endpoint="right"}
        values: 0+600x30
      - series: prefix_router_pod_checked_prompt_tokens_total{job="r",endpoint="idle"}
        values: 0+60x30
      - series: prefix_router_pod_false_hit_tokens_total{job="r",endpoint="idle"}
        values: 0+30x30
      - series: prefix_router_pod_false_miss_tokens_total{job="r",endpoint="idle"}
        values: 0+30x30
    alert_rule_test:
      - {alertname: PrefixRouterLedgerDrift, eval_time: 10m, exp_alerts: []}
      - alertname: PrefixRouterLedgerDrift
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: r, endpoint: drifting}
            exp_annotations:
              summary: The ledger of drifting is wrong about 20% of prompt tokens.
              description: Look for traffic that bypasses the router, a fixed ledgerTokens of the wrong size, or replicas that do not share.

  - name: DiscoveryStale
    interval: 1m
    input_series:
      - series: prefix_router_discovery_age_seconds{job="r",instance="cut-off"}
        values: 0+60x10
      - series: prefix_router_discovery_age_seconds{job="r",instance="blip"}
        values: 5 5 5 5 65 5 5
    alert_rule_test:
      - {alertname: PrefixRouterDiscoveryStale, eval_time: 3m, exp_alerts: []}
      - alertname: PrefixRouterDiscoveryStale
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: r, instance: cut-off}
            exp_annotations:
              summary: cut-off has not heard from the API server for 5m 0s.
              description: It serves the pods that it last knew and will not see new ones. Its log gives the cause.

  - name: ScrapeStale
    interval: 1m
    input_series:
      - series: prefix_router_pod_scrape_age_seconds{job="r",endpoint="mute"}
        values: 0+60x10
      - series: prefix_router_pod_up{job="r",endpoint="mute"}
        values: 1+0x10
      - series: prefix_router_pod_scrape_age_seconds{job="r",endpoint="loading"}
        values: 0+60x10
      - series: prefix_router_pod_up{job="r",endpoint="loading"}
        values: 0+0x10
      - series: prefix_router_pod_scrape_age_seconds{job="r",endpoint="fine"}
        values: 1+0x10
      - series: prefix_router_pod_up{job="r",endpoint="fine"}
        values: 1+0x10
    alert_rule_test:
      - {alertname: PrefixRouterScrapeStale, eval_time: 5m, exp_alerts: []}
      - alertname: PrefixRouterScrapeStale
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, job: r, endpoint: mute}
            exp_annotations:
              summary: The metrics of mute cannot be read.
              description: Routing goes on from the router's own counts, blind to other traffic on the pod. Check its /metrics.

  - name: PodEjected
    interval: 1m
    input_series:
      - series: prefix_router_pod_ejections_total{job="r",endpoint="failing"}
        values: 0+2x10
      - series: prefix_router_pod_ejections_total{job="r",endpoint="once"}
        values: 0 1+0x10
    alert_rule_test:
      - {alertname: PrefixRouterPodEjected, eval_time: 4m, exp_alerts: []}
      - alertname: PrefixRouterPodEjected
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: r, endpoint: failing}
            exp_annotations:
              summary: failing keeps being ejected for failing requests.
              description: Its traffic goes to the other pods. Read that pod's log.

  - name: EventLoopLag
    interval: 1m
    input_series:
      - series: prefix_router_event_loop_lag_seconds_bucket{job="r",instance="busy",le="0.1"}
        values: 0+60x10
      - series: prefix_router_event_loop_lag_seconds_bucket{job="r",instance="busy",le="0.25"}
        values: 0+120x10
      - series: prefix_router_event_loop_lag_seconds_bucket{job="r",instance="busy",le="+Inf"}
        values: 0+120x10
      - series: prefix_router_event_loop_lag_seconds_bucket{job="r",instance="calm",le="0.1"}
        values: 0+119x10
      - series: prefix_router_event_loop_lag_seconds_bucket{job="r",instance="calm",le="0.25"}
        values: 0+120x10
      - series: prefix_router_event_loop_lag_seconds_bucket{job="r",instance="calm",le="+Inf"}
        values: 0+120x10
    alert_rule_test:
      - {alertname: PrefixRouterEventLoopLag, eval_time: 3m, exp_alerts: []}
      - alertname: PrefixRouterEventLoopLag
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, job: r, instance: busy}
            exp_annotations:
              summary: busy is short of CPU, which delays every token.
              description: Remove any CPU limit, or add replicas.

  - name: LineFull
    interval: 1m
    input_series:
      - series: prefix_router_requests_total{job="r",outcome="line_full"}
        values: 0+0x5 10+10x10
      - series: prefix_router_requests_total{job="r",outcome="rejected"}
        values: 0+100x15
    alert_rule_test:
      - {alertname: PrefixRouterLineFull, eval_time: 5m, exp_alerts: []}
      - alertname: PrefixRouterLineFull
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, job: r}
            exp_annotations:
              summary: The router is refusing requests with 429.
              description: The waiting line, or the memory for request bodies, is full. The heaviest tenant is refused first. Limit its rate, or add vLLM pods.

  - name: ConfigRefused
    interval: 1m
    input_series:
      - series: prefix_router_config_valid{job="r",instance="stuck"}
        values: 1 0x9
      - series: prefix_router_config_valid{job="r",instance="mended"}
        values: 1 0 0 1x7
    alert_rule_test:
      - {alertname: PrefixRouterConfigRefused, eval_time: 2m, exp_alerts: []}
      - alertname: PrefixRouterConfigRefused
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: r, instance: stuck}
            exp_annotations:
              summary: stuck has refused its file of classes and tenants.
              description: An earlier file is still in force, but a router that restarts will not come up. Its log gives the line and the cause.

  - name: RedisDown
    interval: 1m
    input_series:
      - series: prefix_router_redis_up{job="r",instance="alone"}
        values: 1 0+0x10
      - series: prefix_router_redis_up{job="r",instance="back"}
        values: 1 0 0 1+0x10
    alert_rule_test:
      - {alertname: PrefixRouterRedisDown, eval_time: 3m, exp_alerts: []}
      - alertname: PrefixRouterRedisDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, job: r, instance: alone}
            exp_annotations:
              summary: alone cannot reach Redis.
              description: It routes by its own traffic alone, which lowers the hit rate.

  - name: NoReadyPods
    interval: 1m
    input_series:
      - series: prefix_router_ready_pods{job="r",instance="starting"}
        values: 0+0x10
      - series: prefix_router_ready_pods{job="r",instance="running"}
        values: 4+0x4 0+0x5
      - series: prefix_router_requests_total{job="r",instance="starting",outcome="no_pod"}
        values: 0+1x10
      - series: prefix_router_ready_pods{job="scaled-to-zero"}
        values: 0+0x10
      - series: prefix_router_requests_total{job="scaled-to-zero",outcome="no_pod"}
        values: 7+0x10
      - series: prefix_router_requests_total{job="scaled-to-zero",outcome="unknown_route"}
        values: 0+1x10
      - series: prefix_router_waiting_requests{job="scaled-to-zero"}
        values: 0+1x10
    alert_rule_test:
      - {alertname: PrefixRouterNoReadyPods, eval_time: 4m, exp_alerts: []}
      - alertname: PrefixRouterNoReadyPods
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: r}
            exp_annotations:
              summary: The router is refusing requests because it has no pod.
              description: Its log says why. If the pool scales from zero, podWait must cover a pod's start.

  - name: PoolNotStarting
    interval: 1m
    input_series:
      - series: prefix_router_ready_pods{job="stuck"}
        values: 0+0x40
      - series: prefix_router_waiting_requests{job="stuck"}
        values: 0+0x19 1 1 0 0 1 0 0 1 1 0 0 1 0 0 1 1 0 0 1 1
      - series: prefix_router_ready_pods{job="scaled-to-zero"}
        values: 0+0x40
      - series: prefix_router_waiting_requests{job="scaled-to-zero"}
        values: 0+0x40
      - series: prefix_router_ready_pods{job="cold-start"}
        values: 0+0x29 1+0x10
      - series: prefix_router_waiting_requests{job="cold-start"}
        values: 0+0x19 3+0x20
    alert_rule_test:
      - {alertname: PrefixRouterPoolNotStarting, eval_time: 29m, exp_alerts: []}
      - alertname: PrefixRouterPoolNotStarting
        eval_time: 38m
        exp_alerts:
          - exp_labels: {severity: critical, job: stuck}
            exp_annotations:
              summary: Requests have been waiting for a first pod for 15 minutes.
              description: Check the autoscaler, and the events of the vLLM pods.

# Scales the vLLM Deployment, from zero, on the requests open in the router, waiting or running.
# Change the Deployment's name, the Prometheus address, the two labels and the first threshold.
# Set the chart's podWait to cover a scrape, a poll and a pod's start, such as 600.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef:
    name: vllm
  # With 1, no request ever waits for a model to load.
  minReplicaCount: 0
  maxReplicaCount: 16
  # How soon a first request is noticed, once Prometheus has it.
  pollingInterval: 5
  # Seconds without a request before all pods go. Keep it above a pod's start.
  cooldownPeriod: 1800
  initialCooldownPeriod: 1800
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Each pod that goes takes its cache with it.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 300}
  triggers:
    - name: open-requests
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(avg_over_time(prefix_router_requests_in_flight{namespace="llm",job="prefix-router"}[1m]))
        # Open requests for each pod.
        threshold: "16"
        # Anything above this wakes the pool. One request is only a fraction of the minute's average.
        activationThreshold: "0"
        # A lost scrape must not read as no load.
        ignoreNullValues: "false"
    # A request that begins and ends between two scrapes never shows as open. This asks for one pod while there are any.
    - name: any-request
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(rate(prefix_router_requests_total{namespace="llm",job="prefix-router",outcome!~"unknown_route|unauthorized"}[2m])) > bool 0
        threshold: "1"
        activationThreshold: "0"
        ignoreNullValues: "false"

# Scales the vLLM Deployment on the requests open in the router, waiting or running.
# Change the Deployment's name, the Prometheus address, the two labels and the threshold.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef:
    name: vllm
  # A router with no pods is unready and gets no requests, so nothing would scale up from zero.
  minReplicaCount: 1
  maxReplicaCount: 16
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Each pod that goes takes its cache with it.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 300}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(avg_over_time(prefix_router_requests_in_flight{namespace="llm",job="prefix-router"}[1m]))
        # Open requests for each pod.
        threshold: "16"
        # A lost scrape must not read as no load.
        ignoreNullValues: "false"

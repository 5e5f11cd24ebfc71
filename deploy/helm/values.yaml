# Where the vLLM pods are. Set one of selector, inferencePool and simulator.enabled.
selector: {}            # their labels, such as {app: vllm}
targetPorts: [8000]     # their ports; each pod and port is one endpoint
inferencePool: ""       # an InferencePool, which gives both
podNamespace: ""        # their namespace, if not the release's

replicas: 1             # more than one share their ledgers; see redis
ledgerTokens: auto      # each ledger's size in tokens; auto follows the pod's cache
maxWait: 45             # the most seconds a request waits in the router; 0 for none
maxBodyMiB: 64
maxBufferedMiB: 1024    # all request bodies held at once
drainDelay: 5           # seconds of taking new requests after SIGTERM
shutdownTimeout: 600    # seconds for open streams to end after that; the grace period covers both
listenAddress: ""       # empty is every address, IPv4 and IPv6

image:
  repository: prefix-router   # build it from the Dockerfile and push it where the cluster can pull
  tag: ""                     # the chart's appVersion
  digest: ""                  # wins over the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

service:
  type: ClusterIP
  port: 8080
  annotations: {}

# The key that vLLM was given with --api-key. Only the router's own probes use it.
probeApiKey:
  secretName: ""
  secretKey: api-key

# Memory is worked out from these, unless resources names it.
sizing:
  engines: 32           # the most caches in the pool: pods x ports x data-parallel ranks
  cacheTokens: 1000000  # the largest cache, offload included; used while ledgerTokens is auto
resources:
  requests:
    cpu: 1              # one event loop uses at most one core; a limit would stall streams

redis:
  url: ""               # your own Redis or Valkey; the chart keeps the URL in a Secret
  secretName: ""        # or a Secret of yours that holds the URL
  secretKey: url
  bundled:
    enabled: auto       # auto: run a Valkey if replicas > 1 and no URL is given
    image: valkey/valkey:9.1-alpine
    memoryMiB: 512
    passwordSecret: ""  # a Secret with a URL-safe "password"; generated if empty

# Be a gateway's endpoint picker. The Service then offers ext_proc on 9002 in place of the proxy.
picker:
  enabled: false
  tls: true
  tlsSecret: ""         # a kubernetes.io/tls Secret; self-signed if empty
  createPool: false     # make the InferencePool, from selector and targetPorts
  failureMode: FailClose

# Record traffic, without its text, to /capture/POD.jsonl.
capture:
  enabled: false
  maxMiB: 1024
  claimName: ""         # a PersistentVolumeClaim; an emptyDir if empty

tracing:
  endpoint: ""          # an OTLP collector, such as http://otel-collector:4318
  protocol: http/protobuf

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}            # what your Prometheus selects by, such as {release: kube-prometheus-stack}
alerts:
  enabled: false
  labels: {}
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# Who may connect, as NetworkPolicy peers. An empty list admits nobody.
networkPolicy:
  enabled: false
  clients:
    - podSelector: {}
  admin:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring

# Simulated vLLM pods, to try the router without GPUs.
simulator:
  enabled: false
  replicas: 4
  model: m
  extraArgs: []

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1
rbac:
  create: true
serviceAccount:
  create: true
  name: ""
  annotations: {}

fullnameOverride: ""
extraArgs: []           # any other flags of `prefix-router serve`
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
podLabels: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []   # if empty, replicas prefer different nodes

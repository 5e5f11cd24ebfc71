# Where the vLLM pods are. Set one of selector, inferencePool and simulator.enabled.
selector: {}            # their labels, such as {app: vllm}; or matchLabels and matchExpressions, as in a Deployment
targetPorts: [8000]     # their ports; each pod and port is one endpoint
inferencePool: ""       # an InferencePool, which gives both
podNamespace: ""        # their namespace, or a list of several, if not the release's

# Dial the pods with https. Naming a CA or a server name turns it on too.
podTls:
  enabled: false
  caSecret: ""          # a Secret with the CA of their certificates; the system's CAs if neither is given
  caConfigMap: ""       # or a ConfigMap
  caKey: ca.crt
  serverName: ""        # the name in their certificates, since pods are dialled by address

replicas: 1             # more than one share their ledgers; see redis
ledgerTokens: auto      # each ledger's size in tokens; auto follows the pod's cache
maxWait: "off"          # send a request on after this many seconds in the router, room or not; 0 is at once
podWait: 10             # seconds that a request waits while no pod is ready; to scale from zero, a pod's start
maxConnections: 16384   # clients' connections open at once
maxBodyMiB: 64
maxBufferedMiB: 1024    # all requests and unread replies held at once
drainDelay: 5           # seconds of taking new requests after SIGTERM
shutdownTimeout: 600    # seconds for open streams to end after that; the grace period covers both
listenAddress: ""       # empty is every address, IPv4 and IPv6
pathPrefix: ""          # serve under this path, such as /llm; the Ingress and the HTTPRoute match it
allowRoutes: []         # more routes to forward, such as ["POST /v1/custom"]
allowTransferParams: false   # let clients send kv_transfer_params and bootstrap_*, which name hosts that a pod dials

# What good service is, in seconds, for every class that has no objective of its own.
slo:
  ttft: 5               # to the first token
  ttftPer1k: 0.1        # added to that for each 1,000 prompt tokens
  token: 0.1            # the mean for later tokens

# Classes and tenants, as in the file of --config. A change reaches running routers without a restart.
# The chart keeps it in a ConfigMap, or in a Secret if a tenant has a cache_salt.
config: {}
#  classes:
#    interactive: {priority: 10, objective: {ttft: 2}}
#    batch: {background: true}
#  tenants:
#    shop: {keys: ["sha256:..."], class: interactive, weight: 2}
configSecret:
  secretName: ""        # or a Secret of yours that holds the whole file, which keeps salts out of your values
  secretKey: config.yaml
tenantHeader: ""        # a header that names the tenant; only a proxy of yours may set it

tls:
  secretName: ""        # a kubernetes.io/tls Secret for the client port; a renewed one is used without a restart

image:
  repository: prefix-router   # build it from the Dockerfile and push it where the cluster can pull
  tag: ""                     # the chart's appVersion
  digest: ""                  # wins over the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []
global:
  imageRegistry: ""           # every image comes from here, in place of its own registry
  imagePullSecrets: []        # added to imagePullSecrets; plain names will do

service:
  type: ClusterIP
  port: 8080
  annotations: {}

ingress:
  enabled: false
  className: ""
  hosts: []             # such as [llm.example.com]; any host if empty
  tlsSecret: ""         # the certificate that the ingress controller shows for those hosts
  annotations: {}       # over the chart's own, which set NGINX up for long streams and large bodies

# A Gateway API route to the Service, or to the InferencePool if the router is a picker.
httpRoute:
  enabled: false
  parentRefs: []        # such as [{name: gateway, namespace: infra}]
  hostnames: []
  timeout: 0s           # for a whole request and its reply; 0s is none
  annotations: {}

# The key that vLLM was given with --api-key. It is sent in place of a tenant's checked key, and with probes.
podApiKey:
  secretName: ""
  secretKey: api-key
# A key for the router's own probes alone.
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
  # Tells an Istio gateway to use TLS to the picker.
  destinationRule:
    enabled: false
    trafficPolicy:
      tls:
        mode: SIMPLE
        insecureSkipVerify: true   # the self-signed certificate cannot be verified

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
extraContainers: []     # beside the router; one without a securityContext gets the router's
extraInitContainers: []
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

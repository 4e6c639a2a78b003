# docs/kubernetes.md and docs/deployment.md explain how to choose these.

# A Hugging Face model's name, or a folder that `volumes` mounts.
model: HuggingFaceTB/SmolVLM-256M-Instruct

# e/p/d, e/pd, ep/d or epd; p/d or pd for a model that reads text only. Roles that share a process
# take the values of the last of them: `decode` for pd and epd, `prefill` for ep. Under auto, each of
# `decode.replicas` holds the whole model and chooses its own role.
topology: e/p/d

image:
  repository: epd
  tag: "" # Default: the chart's appVersion, then -cuda or -cpu.
  pullPolicy: IfNotPresent
  pullSecrets: []

gpu:
  enabled: true # one card for each worker, or as many as its tensor-parallel-size in `flags`
  resource: nvidia.com/gpu
  runtimeClassName: ""
  # CUDA IPC between the prefill and decode pods of one node. Without it KV goes through the host.
  ipc:
    # Puts those pods in the node's PID and IPC namespaces, and together where they fit. The
    # namespace must admit `privileged` pods.
    enabled: false
    # They must also see each other's card, and the device plugin shows a pod only its own. So name
    # a ResourceClaim for several cards, which they then share in place of `resource`, and give
    # each role its own with `flags: {device: "cuda:1"}`.
    resourceClaim: ""

# Flags of every service, without their dashes, as in {max-model-len: 8192}. Without that one, each
# worker shortens the model's context to what fits its card.
flags:
  log-format: json
# More variables for every service, written as in a container.
env: []
volumes: []
volumeMounts: []

drainTimeoutSeconds: 60
# How long a pod may take to download and load the model.
startupTimeoutSeconds: 7200

cache:
  # A ReadWriteMany claim that keeps models and compiled kernels. Without one, each pod downloads.
  existingClaim: ""

# KV tiers below the pool of each prefill and decode pod. See docs/kv-tiers.md.
kvCache:
  hostBytes: 0 # of each pod's memory: add it to the role's `resources`
  existingClaim: "" # ReadWriteMany, for a folder that the pods share and that outlives them
  dirBytes: 10737418240 # the most that the folder takes of that claim

secrets:
  # A Secret with the keys api-key, cluster-token, redis-password (redis-url if redis.enabled is
  # false) and, optionally, hf-token. Without one, the chart makes its own and keeps it on upgrade.
  existingSecret: ""
  apiKey: "" # Default: random.
  hfToken: ""
  redisPassword: "" # Default: random, or none for your own Redis.
  redisUrl: "" # if redis.enabled is false

# TLS between the services.
tls:
  existingSecret: "" # with tls.crt, tls.key and ca.crt
  serverName: epd # the DNS name in that certificate
  mutual: true

gateway:
  replicas: 2
  service:
    type: ClusterIP
    annotations: {}
    httpPort: 8000
    grpcPort: 50051
  # TLS on both of those ports.
  tls:
    existingSecret: "" # with tls.crt and tls.key
  resources:
    requests: {cpu: "1", memory: 2Gi}
  # A gateway has no queue: its work is decoding pictures.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    cpuUtilization: 70
  # Each worker role takes these too. With {api-server-count: 4} a gateway pod runs four
  # processes: ask for four times the `resources`.
  flags: {}
  env: []
  maxUnavailable: 1 # pods that an eviction may take at once
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0} # on GPUs, this needs a spare card
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

# `targets` are averages for each pod. prometheus-adapter.yaml makes them known to Kubernetes.
encoder:
  replicas: 1
  resources:
    requests: {cpu: "2", memory: 4Gi}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    targets:
      epd_queued_units: 32

prefill:
  replicas: 1
  resources:
    requests: {cpu: "2", memory: 6Gi}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    targets:
      epd_queued_tokens: 8192

decode:
  replicas: 1
  resources:
    requests: {cpu: "2", memory: 6Gi}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    targets:
      epd_num_requests_waiting: 2
      # The queue is empty until the pool is full, so alone it would shed busy workers.
      epd_kv_cache_usage_perc: 0.7

redis:
  enabled: true
  image: redis:8-alpine
  maxmemory: 256mb
  resources:
    requests: {cpu: 100m, memory: 384Mi}

networkPolicy:
  enabled: true
  # Lists of NetworkPolicy peers. An empty one admits anyone.
  gatewayFrom: []
  metricsFrom:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring

# For the Prometheus Operator. Pods also carry prometheus.io annotations.
podMonitor:
  enabled: false
  labels: {}

image:
  # Required: where you pushed the image that deploy/Containerfile builds. It may end in a tag or a digest.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

nri:
  # false where the runtime has no NRI, and runs containers through `varek container wrap`.
  enabled: true
  # The host's folder that holds nri.sock.
  folder: /var/run/nri

daemon:
  # false where the host runs `varek daemon` itself.
  enabled: true
  # "[::]" where pods have IPv6 addresses.
  metricsAddress: 0.0.0.0
  # No limit: each container's ring and table are charged to the daemon.
  resources:
    requests: {cpu: 10m, memory: 64Mi}

node:
  resources:
    requests: {cpu: 10m, memory: 32Mi}

# The kubelet's --root-dir.
kubeletFolder: /var/lib/kubelet
# The host's folder for the program that the runtime launches. It must not be mounted noexec.
programFolder: /opt/varek/bin

# The runtime classes that confined pods may name. List only runc and crun: never gVisor or Kata.
runtimeClasses: []

onBehalfOf:
  # The namespaces whose pods may use varek.dev/on-behalf-of. Nodes can then read every Secret there.
  namespaces: []

podMonitor:
  # Takes effect where the Prometheus operator is installed.
  enabled: true
  interval: 30s
  labels: {}

nodeSelector: {}
tolerations:
  - operator: Exists
priorityClassName: system-node-critical

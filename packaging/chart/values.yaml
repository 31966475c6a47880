# docs/helm.md explains each of these.

# containerd, k3s or rke2. The last two have run only against stand-ins, never on real k3s or RKE2.
preset: containerd
# installed, or removed to take the shim off the nodes.
state: installed
# Gives the shim to pods that name no RuntimeClass too.
defaultRuntime: false
# Has systemd run "sandboxctl recover" before each start of containerd.
recover: true
# The keys of docs/settings.md, as in {ledger_max_age: 90d}.
settings: {}

image:
  # The name in the archive. Change it if you push the image to a registry.
  repository: localhost/containerd-shim-sandbox
  # Empty means the chart's version.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

containerd:
  # Empty means the preset's socket.
  address: ""
  # The directory for the programs. Where /usr is read-only, try /opt/containerd/bin.
  binDir: /usr/local/bin
  # The file from which containerd's configuration is written at each start, as under MicroK8s. This has run only against a stand-in.
  configTemplate: ""
  # The handler for the chart's own pods. Empty means each node's default.
  stockHandler: ""
  # A shell command for nodes without systemd.
  restartCommand: ""
  restartTimeoutSeconds: 300

agent:
  # Logs a line of JSON for each run that ends.
  enabled: true
  # Also records an Event on the pod for each failure.
  events: true

metrics:
  enabled: true
  # On the pod's address.
  port: 9464
  # These two need the Prometheus Operator, which may select them by their labels.
  podMonitor: {enabled: false, labels: {}}
  prometheusRule: {enabled: false, labels: {}}

# A node that joins with a taint of this key loses it when it is ready.
startupTaint: startup-taint.cluster-autoscaler.kubernetes.io/sandbox
hostNetwork: false
nodeSelector: {}
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
# How many nodes a change reaches at a time.
maxUnavailable: 1
# For each container.
resources:
  requests: {cpu: 5m, memory: 32Mi}
podLabels: {}
podAnnotations: {}
env: []

# docs/kubernetes.md explains how to install, grow and shrink the cluster.

image:
  repository: "" # Required: build deploy/Dockerfile, and push it to your registry.
  tag: "" # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: [] # Names of Secrets.

replicas: 3
clusterDomain: cluster.local

# A Secret that you make, with the keys username, password and cluster-secret. The chart makes
# none, because a random one would change whenever it is rendered without access to the cluster.
# Default: the name of the StatefulSet.
secretName: ""

# Any of docs/settings.md, such as `log_level: debug`.
settings: {}
# The text of a rabbitmq.conf. Changing it restarts the pods one by one.
rabbitmqConf: ""

tls:
  secretName: "" # A Secret with tls.crt and tls.key. It opens the ports 5671, 5551 and 15671.

storage:
  size: 20Gi
  className: "" # Default: the cluster's own.

resources:
  requests: {cpu: "1", memory: 2Gi}
  limits: {memory: 2Gi}

service:
  type: ClusterIP
  annotations: {}

metrics:
  podMonitor:
    enabled: false # It needs the Prometheus operator.
    labels: {}
    interval: 15s

placement:
  onePodPerHost: true
  spreadOverZones: true # Hosts without the label topology.kubernetes.io/zone then get no pod.
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

podAnnotations: {}
podLabels: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

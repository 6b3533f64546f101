{{- with .Values.metrics.podMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "leveret.name" $ }}
  labels: {{- merge (include "leveret.labels" $ | fromYaml) .labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "leveret.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: prometheus
      interval: {{ .interval | quote }}
    # RabbitMQ's alerts on single queues need these.
    - port: prometheus
      interval: {{ .interval | quote }}
      path: /metrics/detailed
      params:
        family: [queue_coarse_metrics, queue_metrics]
    # Leveret's own metrics. Without a login they are totals.
    - port: http
      interval: {{ .interval | quote }}
{{- end }}
{{- end }}

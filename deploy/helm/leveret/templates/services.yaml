apiVersion: v1
kind: Service
metadata:
  name: {{ include "leveret.name" . }}-nodes
  labels: {{- include "leveret.labels" . | nindent 4 }}
spec:
  clusterIP: None
  ipFamilyPolicy: PreferDualStack
  publishNotReadyAddresses: true # Nodes become ready by finding each other.
  selector: {{- include "leveret.selector" . | nindent 4 }}
  ports:
    - {name: cluster, port: 25672, targetPort: cluster}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "leveret.name" . }}
  labels: {{- include "leveret.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  ipFamilyPolicy: PreferDualStack
  selector: {{- include "leveret.selector" . | nindent 4 }}
  ports:
    {{- /* The metrics need no login, and are scraped from each pod. */}}
    {{- range $name, $port := omit (include "leveret.clientPorts" . | fromYaml) "prometheus" }}
    - {name: {{ $name }}, port: {{ $port }}, targetPort: {{ $name }}}
    {{- end }}

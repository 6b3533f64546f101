{{/* Short enough for the revision label of a StatefulSet's pods. */}}
{{- define "leveret.name" -}}
{{- $name := contains "leveret" .Release.Name | ternary .Release.Name (print .Release.Name "-leveret") -}}
{{- $name | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "leveret.selector" -}}
app.kubernetes.io/name: leveret
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "leveret.labels" -}}
{{ include "leveret.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end -}}

{{/* What follows a pod's name in its fully qualified one. */}}
{{- define "leveret.domain" -}}
{{ include "leveret.name" . }}-nodes.$(POD_NAMESPACE).svc.{{ .Values.clusterDomain }}
{{- end -}}

{{/* The first three pods found the cluster, and any further ones join through them. */}}
{{- define "leveret.peers" -}}
{{- $peers := list -}}
{{- range until (min 3 .Values.replicas | int) -}}
{{- $pod := printf "%s-%d" (include "leveret.name" $) . -}}
{{- $peers = append $peers (printf "%s=%s.%s:25672" $pod $pod (include "leveret.domain" $)) -}}
{{- end -}}
{{- join ", " $peers -}}
{{- end -}}

{{- define "leveret.clientPorts" -}}
amqp: 5672
stream: 5552
http: 15672
prometheus: 15692
{{- if .Values.tls.secretName }}
amqps: 5671
stream-tls: 5551
https: 15671
{{- end }}
{{- end -}}

{{/* The settings that the other values decide. A user's `settings` may not name them. */}}
{{- define "leveret.settings" -}}
{{- $own := dict "bind" "::" "prometheus_port" "15692" -}}
{{- if .Values.tls.secretName -}}
{{- $_ := set $own "tls_cert" "/etc/leveret/tls/tls.crt" -}}
{{- $_ := set $own "tls_key" "/etc/leveret/tls/tls.key" -}}
{{- end -}}
{{- $fixed := list "name" "zone" "plain_bind" "advertise" "peers" "join" "cluster_secret" "secondary_cluster_secret" "default_user" "default_pass" -}}
{{- range $key, $value := .Values.settings -}}
{{- $isListener := and (hasSuffix "_port" $key) (not (contains "advertised" $key)) -}}
{{- if or (hasKey $own $key) (has $key $fixed) $isListener -}}
{{- fail (printf "settings.%s cannot be set, because the chart decides it" $key) -}}
{{- end -}}
{{- /* toJson keeps a large number out of scientific notation. */ -}}
{{- $_ := set $own $key (kindIs "string" $value | ternary $value (toJson $value)) -}}
{{- end -}}
{{- range $key, $value := $own }}
- {name: LEVERET_{{ upper $key }}, value: {{ $value | quote }}}
{{- end -}}
{{- end -}}

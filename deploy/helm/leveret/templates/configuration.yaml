{{- with .Values.rabbitmqConf }}
# A Secret, since such a file may hold passwords.
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "leveret.name" $ }}-conf
  labels: {{- include "leveret.labels" $ | nindent 4 }}
data:
  rabbitmq.conf: {{ b64enc . | quote }}
{{- end }}

{{- $name := include "leveret.name" . }}
{{- $secret := .Values.secretName | default $name | quote }}
{{- $repository := required "set image.repository to where you have pushed the image" .Values.image.repository }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "leveret.labels" . | nindent 4 }}
spec:
  serviceName: {{ $name }}-nodes
  replicas: {{ .Values.replicas }}
  podManagementPolicy: Parallel # No node is ready alone, so none may wait for another to be.
  selector:
    matchLabels: {{- include "leveret.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "leveret.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/rabbitmq-conf: {{ sha256sum .Values.rabbitmqConf | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would set LEVERET_* variables.
      terminationGracePeriodSeconds: 420 # The two waits before a stop, and the stop.
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ . | quote }}
        {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.placement }}
      {{- if .spreadOverZones }}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {{- include "leveret.selector" $ | nindent 14 }}
      {{- end }}
      {{- if .onePodPerHost }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "leveret.selector" $ | nindent 18 }}
      {{- end }}
      {{- with .nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      {{- end }}
      containers:
        - name: leveret
          image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: LEVERET_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: LEVERET_ZONE # Empty where Kubernetes does not copy this label to pods.
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}
            - name: LEVERET_ADVERTISE
              value: $(LEVERET_NAME).{{ include "leveret.domain" . }}
            - name: LEVERET_PEERS
              value: {{ include "leveret.peers" . | quote }}
            - name: LEVERET_CLUSTER_SECRET
              valueFrom:
                secretKeyRef: {name: {{ $secret }}, key: cluster-secret}
            - name: LEVERET_SECONDARY_CLUSTER_SECRET # Only while the secret is being changed.
              valueFrom:
                secretKeyRef: {name: {{ $secret }}, key: secondary-cluster-secret, optional: true}
            - name: LEVERET_DEFAULT_USER
              valueFrom:
                secretKeyRef: {name: {{ $secret }}, key: username}
            - name: LEVERET_DEFAULT_PASS
              valueFrom:
                secretKeyRef: {name: {{ $secret }}, key: password}
            {{- include "leveret.settings" . | trim | nindent 12 }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            {{- range $port, $number := include "leveret.clientPorts" . | fromYaml }}
            - {name: {{ $port }}, containerPort: {{ $number }}}
            {{- end }}
            - {name: cluster, containerPort: 25672}
          # A restart cures neither a partition nor a long recovery, so only readiness asks those.
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            tcpSocket: {port: http}
            periodSeconds: 20
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /api/health/checks/ready-to-serve-clients, port: http}
            periodSeconds: 2
            timeoutSeconds: 3
          {{- /* A lone node has no one to hand over to. */}}
          {{- if gt (int .Values.replicas) 1 }}
          lifecycle:
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - >-
                    leveret ctl await_online_quorum_plus_one --timeout 300;
                    leveret ctl drain --timeout 60
          {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/leveret}
            {{- if .Values.rabbitmqConf }}
            - {name: conf, mountPath: /etc/rabbitmq/conf.d, readOnly: true}
            {{- end }}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/leveret/tls, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      {{- if or .Values.rabbitmqConf .Values.tls.secretName .Values.extraVolumes }}
      volumes:
        {{- if .Values.rabbitmqConf }}
        - {name: conf, secret: {secretName: {{ $name }}-conf}}
        {{- end }}
        {{- with .Values.tls.secretName }}
        - {name: tls, secret: {secretName: {{ . | quote }}}}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.storage.size | quote }}}

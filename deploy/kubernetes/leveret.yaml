# Three nodes in three zones. It needs an image and a Secret: see docs/kubernetes.md.
apiVersion: v1
kind: Service
metadata:
  name: leveret-nodes
spec:
  clusterIP: None
  ipFamilyPolicy: PreferDualStack
  publishNotReadyAddresses: true # Nodes become ready by finding each other.
  selector: {app.kubernetes.io/name: leveret}
  ports:
    - {name: cluster, port: 25672, targetPort: cluster}
---
apiVersion: v1
kind: Service
metadata:
  name: leveret
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {app.kubernetes.io/name: leveret}
  ports:
    - {name: amqp, port: 5672, targetPort: amqp}
    - {name: stream, port: 5552, targetPort: stream}
    - {name: http, port: 15672, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: leveret
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: leveret}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: leveret
spec:
  serviceName: leveret-nodes
  replicas: 3
  podManagementPolicy: Parallel # No node is ready alone, so none may wait for another to be.
  selector:
    matchLabels: {app.kubernetes.io/name: leveret}
  template:
    metadata:
      labels: {app.kubernetes.io/name: leveret}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would set LEVERET_* variables.
      terminationGracePeriodSeconds: 420 # The two waits before a stop, and the stop.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {app.kubernetes.io/name: leveret}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: leveret}
      containers:
        - name: leveret
          image: registry.example/leveret:0.2.0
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
              value: $(LEVERET_NAME).leveret-nodes.$(POD_NAMESPACE).svc.cluster.local
            - name: LEVERET_PEERS # The founders. Further pods join through them.
              value: >-
                leveret-0=leveret-0.leveret-nodes.$(POD_NAMESPACE).svc.cluster.local:25672,
                leveret-1=leveret-1.leveret-nodes.$(POD_NAMESPACE).svc.cluster.local:25672,
                leveret-2=leveret-2.leveret-nodes.$(POD_NAMESPACE).svc.cluster.local:25672
            - name: LEVERET_CLUSTER_SECRET
              valueFrom:
                secretKeyRef: {name: leveret, key: cluster-secret}
            - name: LEVERET_SECONDARY_CLUSTER_SECRET # Only while the secret is being changed.
              valueFrom:
                secretKeyRef: {name: leveret, key: secondary-cluster-secret, optional: true}
            - name: LEVERET_DEFAULT_USER
              valueFrom:
                secretKeyRef: {name: leveret, key: username}
            - name: LEVERET_DEFAULT_PASS
              valueFrom:
                secretKeyRef: {name: leveret, key: password}
            - {name: LEVERET_BIND, value: "::"} # IPv4 and IPv6.
            - {name: LEVERET_PROMETHEUS_PORT, value: "15692"}
          ports:
            - {name: amqp, containerPort: 5672}
            - {name: stream, containerPort: 5552}
            - {name: http, containerPort: 15672}
            - {name: prometheus, containerPort: 15692}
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
          lifecycle:
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - >-
                    leveret ctl await_online_quorum_plus_one --timeout 300;
                    leveret ctl drain --timeout 60
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/leveret}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}

# Three replicas of models.mar, from a claim named loadbay-model-store, under loadbay's own server. The image is the
# target `standalone`, and the key is in a Secret named loadbay-key. See docs/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: loadbay
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: loadbay}
  template:
    metadata:
      labels: {app.kubernetes.io/name: loadbay}
    spec:
      automountServiceAccountToken: false
      # preStop, then `responseTimeout` (120 s by default) for the requests in hand, then the workers' exit.
      terminationGracePeriodSeconds: 170
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: check
          image: &image loadbay:0.2.0
          args: [loadbay, check, --frontend, loadbay, model_store/models.mar]
          terminationMessagePolicy: FallbackToLogsOnError
          # The server's own limit, so that the memory plan is held against it.
          resources: &resources
            requests: {cpu: "2", memory: 4Gi}
            # Without a CPU limit, torch would start a thread for each core of the node.
            limits: {cpu: "2", memory: 4Gi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: model-store, mountPath: /home/loadbay/model_store, readOnly: true}
            - {name: cache, mountPath: /home/loadbay/.cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: server
          image: *image
          args: [loadbay, serve, model_store/models.mar, --host, 0.0.0.0, --grpc-port, "7070", --logs, "-"]
          env:
            - name: LOADBAY_KEY
              valueFrom:
                secretKeyRef: {name: loadbay-key, key: key}
          ports:
            - {name: inference, containerPort: 8080}
            - {name: metrics, containerPort: 8082}
            - {name: grpc, containerPort: 7070}
          startupProbe:
            httpGet: &ready {path: /_ready, port: inference}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            httpGet: *ready
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          # It asks only the frontend, which restarts its own workers. A restart cures no failed model.
          livenessProbe:
            httpGet: {path: /v2/health/live, port: inference}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # SIGTERM closes the ports at once, and a cluster's DNS may list a stopping pod for 30 s more.
            preStop:
              exec:
                command: [sleep, "35"]
          resources: *resources
          securityContext: *confined
          volumeMounts: *mounts
      volumes:
        - name: model-store
          persistentVolumeClaim: {claimName: loadbay-model-store, readOnly: true}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: loadbay
spec:
  selector: {app.kubernetes.io/name: loadbay}
  ports:
    - {name: inference, port: 8080, targetPort: inference}
    - {name: grpc, port: 7070, targetPort: grpc}

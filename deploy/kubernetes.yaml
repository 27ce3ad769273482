# Three replicas of models.mar, from a claim named loadbay-model-store. Each replica makes its own keys:
# for one key and one address, apply it with the proxy of docs/replicas.md.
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
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: check
          image: &image loadbay:0.2.0
          args: [loadbay, check, model_store/models.mar]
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
          args: [serve, models.mar]
          ports:
            - {name: inference, containerPort: 8080}
            - {name: metrics, containerPort: 8082}
          # There is no liveness probe: the container ends with the JVM, and a restart cures no failed model.
          startupProbe:
            exec: &status
              command: [loadbay, status, --local]
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 120
          readinessProbe:
            exec: *status
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 2
          lifecycle:
            # TorchServe drops its requests when it stops, so they must end while the pod leaves the Service.
            # A cluster's DNS may list it for 30 s more, and the last request then has 15 s.
            preStop:
              exec:
                command: [sleep, "45"]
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

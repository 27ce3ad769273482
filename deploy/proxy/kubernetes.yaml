# What ../Kustomization adds to the replicas. The key is in a Secret named loadbay-key.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: loadbay-proxy
spec:
  replicas: 1 # Two proxies would divide the models differently.
  selector:
    matchLabels: {app.kubernetes.io/name: loadbay-proxy}
  template:
    metadata:
      labels: {app.kubernetes.io/name: loadbay-proxy}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would be variables that begin with LOADBAY_.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        runAsGroup: 99
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: proxy
          image: haproxy:2.6
          env:
            - name: LOADBAY_KEY
              valueFrom:
                secretKeyRef: {name: loadbay-key, key: key}
            - {name: LOADBAY_FRONTEND, value: loadbay}
            - {name: LOADBAY_ARCHIVE_ID, value: models}
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            # The whole name, since HAProxy uses no search domains.
            - name: LOADBAY_REPLICAS
              value: loadbay-replicas.$(NAMESPACE).svc.cluster.local:8080
          ports:
            - {name: inference, containerPort: 8080}
          readinessProbe:
            tcpSocket: {port: inference}
            initialDelaySeconds: 3
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /usr/local/etc/haproxy, readOnly: true}
      volumes:
        - name: config
          configMap: {name: loadbay-proxy}
---
# With no address of its own, its name lists each ready replica.
apiVersion: v1
kind: Service
metadata:
  name: loadbay-replicas
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: loadbay}
  ports:
    - {name: inference, port: 8080, targetPort: inference}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: loadbay-replicas
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: loadbay}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: loadbay-proxy}
      ports: [{port: inference}]

# Scales the Deployment of ../kubernetes.yaml on how long requests wait in its queues.
# prometheus-adapter.yaml provides the metric. See docs/deployment.md.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: loadbay
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: loadbay}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Pods
      pods:
        metric: {name: loadbay_queue_seconds}
        target: {type: AverageValue, averageValue: 100m} # 0.1 s
  behavior:
    # Queue time rises far faster than the load does, and a new pod needs time to load its models.
    scaleUp:
      policies: [{type: Percent, value: 100, periodSeconds: 120}]
    # It is near zero until the pods are almost full, so they go one at a time.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 300}]

# Needs an adapter that serves Prometheus's figures through the custom metrics API.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: draftline
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: draftline }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: { name: draftline_queue_depth }
        target: { type: AverageValue, averageValue: "4" }
  behavior:
    # An empty queue says nothing of how full the batches are, so replicas leave one at a time.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - { type: Pods, value: 1, periodSeconds: 300 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: draftline
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: draftline }

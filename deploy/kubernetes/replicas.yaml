# Pods that load the trainer's snapshots from Kafka and serve requests. The autoscaler sets the replica count.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: liquid-stream-replica
spec:
  selector:
    matchLabels: &labels { app.kubernetes.io/component: replica }
  template:
    metadata:
      labels: *labels
    spec:
      containers:
        - name: service
          env:
            - { name: LIQUID_ROLE, value: replica }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { cpu: "2", memory: 2Gi }
      volumes:
        - name: data # holds the encoders' weights. A pod that exceeds the limit is evicted.
          emptyDir: { sizeLimit: 20Gi }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: liquid-stream-replica
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: liquid-stream-replica }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 70 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: liquid-stream-replica
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/component: replica }

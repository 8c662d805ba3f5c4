# Two identical pods, each with its own volume. One holds the leader lease on Kafka and trains; the other is a standby.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: liquid-stream-trainer
spec:
  replicas: 2
  serviceName: liquid-stream-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: &labels { app.kubernetes.io/component: trainer }
  template:
    metadata:
      labels: *labels
    spec:
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector: { matchLabels: *labels }
      containers:
        - name: service
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { cpu: "2", memory: 4Gi }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: liquid-stream-trainer
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/component: trainer }

# For clients. Replicas serve /predict, and write /learn and /label requests to Kafka.
apiVersion: v1
kind: Service
metadata:
  name: liquid-stream
spec:
  selector: { app.kubernetes.io/component: replica }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
# For Prometheus: one address per pod, whatever its role and whether or not it is ready.
apiVersion: v1
kind: Service
metadata:
  name: liquid-stream-pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: liquid-stream }
  ports:
    - { name: http, port: 8000, targetPort: http }

# Needs a Kafka cluster, your image, and a Secret named liquid-stream: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [trainer.yaml, replicas.yaml, services.yaml]

images:
  - name: liquid-stream
    newName: liquid-stream # the image's name and tag in your registry

configMapGenerator:
  - name: liquid-stream
    literals:
      - LIQUID_KAFKA=kafka:9092
      - LIQUID_TOPIC=liquid
      - LIQUID_SECRETS_DIR=/secrets

patches:
  - path: pod.yaml
    target: { kind: Deployment }
  - path: pod.yaml
    target: { kind: StatefulSet }

labels:
  - pairs: { app.kubernetes.io/name: liquid-stream }
    includeSelectors: true

# Kafka, a trainer, a replica, demo producers, Prometheus and Grafana:
#   docker compose -f deploy/compose.yaml up --build
name: liquid-stream

x-image: &image
  build: ..
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-service: &service
  <<: *image
  stop_grace_period: 30s
  depends_on:
    kafka: { condition: service_healthy }
    secrets: { condition: service_completed_successfully }

x-settings: &settings
  LIQUID_KAFKA: kafka:19092
  LIQUID_TOPIC: digits
  LIQUID_PREDICT_TOPIC: questions
  LIQUID_SECRETS_DIR: /secrets

x-producer: &producer
  <<: *image
  environment:
    LIQUID_KAFKA: kafka:19092
  healthcheck: { disable: true }
  depends_on:
    trainer: { condition: service_healthy }

services:
  secrets:
    image: busybox:stable
    command: [sh, /make-secrets.sh, /secrets]
    network_mode: none
    volumes:
      - ./make-secrets.sh:/make-secrets.sh:ro
      - service-secrets:/secrets/service
      - prometheus-secrets:/secrets/prometheus
      - grafana-secrets:/secrets/grafana

  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    volumes: [kafka:/var/lib/kafka/data]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "localhost:19092"]
      interval: 15s
      timeout: 15s
      start_period: 1m

  trainer:
    <<: *service
    environment: *settings
    ports: ["127.0.0.1:8000:8000"]
    volumes: [trainer:/data, service-secrets:/secrets:ro]

  replica:
    <<: *service
    environment:
      <<: *settings
      LIQUID_ROLE: replica
    ports: ["127.0.0.1:8001:8000"]
    volumes: [replica:/data, service-secrets:/secrets:ro]

  producer:
    <<: *producer
    command: [produce, rotated-digits, --topic=digits, --batch-size=16, --rate=32, --loop]

  # Prediction requests, whose labels are ignored. They run ahead of the training stream, so some are novel.
  questions:
    <<: *producer
    command: [produce, rotated-digits, --topic=questions, --batch-size=16, --rate=48, --seed=1, --loop]

  prometheus:
    image: prom/prometheus:v3.17.1
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes: [./prometheus:/etc/prometheus:ro, prometheus:/prometheus, prometheus-secrets:/secrets:ro]
    depends_on:
      secrets: { condition: service_completed_successfully }

  grafana:
    image: grafana/grafana:13.2.3
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secrets/admin_password
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/liquid-stream.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
      - grafana-secrets:/secrets:ro
    depends_on:
      secrets: { condition: service_completed_successfully }

volumes:
  kafka:
  trainer:
  replica:
  prometheus:
  grafana:
  service-secrets:
  prometheus-secrets:
  grafana-secrets:

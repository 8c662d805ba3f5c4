global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  # One job per model, with its trainer, standbys and replicas. The rules match job names that start with "liquid".
  - job_name: liquid-stream
    authorization:
      credentials_file: /secrets/liquid_predict_token
    static_configs:
      - targets: ["trainer:8000", "replica:8000"]

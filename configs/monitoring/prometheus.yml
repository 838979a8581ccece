# prometheus --config.file configs/monitoring/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: viking-ray
    static_configs:
      # One target for each cluster. Every gateway gives the whole cluster's figures, so two would count them twice.
      - targets: ["127.0.0.1:1933"]

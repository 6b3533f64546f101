# One job for each cluster, with every node as a target. See docs/monitoring.md.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: leveret # The alert LeveretNodeDown looks for names that begin so.
    basic_auth: # A user with the tag `monitoring`. Without one, queues come as totals.
      username: prometheus
      password_file: leveret-password
    static_configs:
      - targets: ["n1.example:15672", "n2.example:15672", "n3.example:15672"]

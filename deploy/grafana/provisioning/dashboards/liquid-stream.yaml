apiVersion: 1
providers:
  - name: liquid-stream
    type: file
    options:
      path: /etc/grafana/dashboards

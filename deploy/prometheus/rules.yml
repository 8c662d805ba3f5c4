# Every rule groups by job, so it holds for any number of processes and across a failover.
groups:
  - name: liquid-stream
    rules:
      - record: job:liquid_lag_messages:sum
        expr: sum by (job) (max by (job, partition) (liquid_lag_messages))

      - record: job:liquid_skill_ratio:max
        expr: max by (job) (liquid_skill_ratio)

      - alert: LiquidSkillLost
        expr: |
          (job:liquid_skill_ratio:max < 0.01 or job:liquid_skill_ratio:max < 0.6 * avg_over_time(job:liquid_skill_ratio:max[1h] offset 10m))
          and sum by (job) (increase(liquid_scored_rows_total[1h])) >= 500
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The model is no better than the base rate, or its skill has fallen below 60% of the average of the previous hour.
          action: Check the drifts and their reasons. If the labels are incorrect, fix their source, then use `liquid-stream rollback`.

      - alert: LiquidColumnMissing
        expr: max by (job, column) (liquid_column_shift{how="more often missing"}) > 0.5
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: In the rows sent for prediction, the column {{ $labels.column }} is missing far more often than in the training data.
          action: Check upstream for a dropped or renamed field, or a new type. If the field is retired, declare the column as ignored.

      - alert: LiquidColumnMoved
        expr: max by (job, column) (liquid_column_shift) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: In the rows sent for prediction, the column {{ $labels.column }} has shifted from the training data.
          action: Check the field upstream for a new name, a new unit or missing values. If the change is real, send labels for such rows.

      - alert: LiquidDrift
        expr: sum by (job) (increase(liquid_drifts_total{kind="new"}[10m])) > 0
        labels: { severity: info }
        annotations:
          summary: The stream changed to a concept that no voter had learned.
          action: The model adapts automatically. Check that the change is real, and not a renamed column or a new unit upstream.

      - alert: LiquidUnfamiliarTraffic
        expr: |
          sum by (job) (increase(liquid_novelty_ratio_sum[5m]))
            / (sum by (job) (increase(liquid_novelty_ratio_count[5m])) >= 100)
          > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The rows sent for prediction differ from the training data.
          action: Compare the clients' features with the training stream's. If the change is real, send labels for such rows.

      - alert: LiquidLabelsStopped
        expr: max by (job) (liquid_label_problem{problem="stopped"}) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Rows are arriving but their labels are not.
          action: Check the label source, label_field and id_field. With default_label every row is now learned with it, so roll back afterwards.

      - alert: LiquidLabelsOneClass
        expr: max by (job) (liquid_label_problem{problem="one_class"}) == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The labels are all of one class.
          action: If only that class is ever reported, set default_label and label_after. Otherwise check the source of the other classes.

      - alert: LiquidLabelJoinLoss
        expr: sum by (job) (increase(liquid_late_labels_total{outcome=~"expired|evicted|unknown|premature"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Rows or labels are being removed from the label join prematurely.
          action: The trainer's log names the limit. Raise max_waiting_rows, max_waiting_bytes or max_waiting_seconds.

      - alert: LiquidFallingBehind
        expr: job:liquid_lag_messages:sum > 1000 and deriv(job:liquid_lag_messages:sum[5m]) >= 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The trainer is over 1,000 messages behind and is not catching up.
          action: Put more rows in each message, send wide rows as Arrow, or give the trainer a faster core, before retention deletes unread messages.

      - alert: LiquidTrainerStalled
        expr: |
          min_over_time(job:liquid_lag_messages:sum[2m]) > 0 and resets(job:liquid_lag_messages:sum[2m]) == 0
          unless sum by (job) (increase(liquid_step_duration_seconds_count[2m])) > 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: Messages are waiting and the trainer is making no progress.
          action: Read the trainer's log, and check its disk and the broker. A restart is safe, since it resumes from its snapshot.

      - alert: LiquidNoTrainer
        expr: |
          (group by (job) (up{job=~"liquid.*"}) unless group by (job) (liquid_role{role="trainer"} == 1))
          or absent(up{job=~"liquid.*"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No process is training.
          action: Read the last lines of the trainer's log, which give the cause and the remedy. If it is running, check Prometheus's target and token.

      - alert: LiquidRejects
        # Any rejected message fires, because it is lost from the stream. An HTTP client receives the error, so a few are tolerated.
        expr: |
          sum by (job, source) (increase(liquid_rejected_total{source!="http"}[5m])) > 0
          or sum by (job, source) (increase(liquid_rejected_total{source="http"}[5m])) > 10
        labels: { severity: warning }
        annotations:
          summary: Input from source {{ $labels.source }} is being rejected.
          action: The dead letters, or the HTTP responses, give each reason. Fix the sender and send the rows again.

      - alert: LiquidReplicaStale
        expr: liquid_staleness_seconds > 60
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} may be serving a stale model."
          action: Check that it can reach Kafka and that a trainer is running. It continues to serve predictions, and catches up automatically.

      - alert: LiquidLogUnreachable
        expr: liquid_log_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot access its log."
          action: Check the broker, or the free space in the state directory. Predictions continue, and learning resumes automatically.

      - alert: LiquidSnapshotsFailing
        expr: sum by (job) (increase(liquid_snapshots_total{outcome=~"failed|damaged"}[5m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A snapshot could not be saved, or is damaged.
          action: Check the disk of the state directory and the snapshots topic. Until a save succeeds, replicas get no new model.

# For `promtool test rules`. Each alert has a job that must fire and jobs that must not.
# The cases compare the ALERTS series, so that the annotations are defined only in the rules file.
rule_files: [../../deploy/prometheus/rules.yml]
evaluation_interval: 1m

tests:
  - name: the skill alert fires for a drop or for no skill, if enough rows were scored
    interval: 1m
    input_series:
      - { series: 'liquid_scored_rows_total{job="dropped"}', values: 0+100x80 }
      - { series: 'liquid_skill_ratio{job="dropped"}', values: 0.4x60 0.15x19 }
      - { series: 'liquid_scored_rows_total{job="no-skill"}', values: 0+100x80 }
      - { series: 'liquid_skill_ratio{job="no-skill"}', values: 0.002x80 }
      - { series: 'liquid_scored_rows_total{job="low-skill"}', values: 0+100x80 }
      - { series: 'liquid_skill_ratio{job="low-skill"}', values: 0.06x80 }
      - { series: 'liquid_scored_rows_total{job="few-rows"}', values: 0+2x80 }
      - { series: 'liquid_skill_ratio{job="few-rows"}', values: 0.5x60 0x19 }
      - { series: 'liquid_scored_rows_total{job="failover", instance="a"}', values: 0+100x60 stale }
      - { series: 'liquid_skill_ratio{job="failover", instance="a"}', values: 0.4x60 stale }
      - { series: 'liquid_scored_rows_total{job="failover", instance="b"}', values: _x61 100+100x19 }
      - { series: 'liquid_skill_ratio{job="failover", instance="b"}', values: _x61 0.4x19 }
    promql_expr_test:
      - expr: &firing 'group by (alertname, job) (ALERTS{alertstate="firing", alertname!="LiquidNoTrainer"})'
        eval_time: 60m
        exp_samples: [{ labels: '{alertname="LiquidSkillLost", job="no-skill"}', value: 1 }]
      - expr: *firing
        eval_time: 70m
        exp_samples:
          - { labels: '{alertname="LiquidSkillLost", job="no-skill"}', value: 1 }
          - { labels: '{alertname="LiquidSkillLost", job="dropped"}', value: 1 }

  - name: the column alert fires for a large and sustained shift
    interval: 1m
    input_series:
      - { series: 'liquid_column_shift{job="large", column="amount"}', values: 2x20 }
      - { series: 'liquid_column_shift{job="small", column="amount"}', values: 0.3x20 }
      - { series: 'liquid_column_shift{job="transient", column="amount"}', values: 2x4 stale }
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{ labels: '{alertname="LiquidColumnMoved", job="large"}', value: 1 }]

  - name: a missing column fires sooner than a shift, also if only one replica receives such rows
    interval: 1m
    input_series:
      - { series: 'liquid_column_shift{job="broken", instance="a", column="dest", how="more often missing"}', values: 2.9x5 stale }
      - { series: 'liquid_column_shift{job="broken", instance="b", column="amount", how="higher"}', values: 0.3x8 }
      - { series: 'liquid_column_shift{job="shifted", column="dest", how="other values"}', values: 2x8 }
      - { series: 'liquid_column_shift{job="few-nulls", column="dest", how="more often missing"}', values: 0.3x8 }
      - { series: 'liquid_column_shift{job="transient", column="dest", how="more often missing"}', values: _x2 2.9 stale }
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: [{ labels: '{alertname="LiquidColumnMissing", job="broken"}', value: 1 }]
      - { expr: *firing, eval_time: 7m }

  - name: a new concept fires and clears, and a recalled one does not fire
    interval: 1m
    input_series:
      - { series: 'liquid_drifts_total{job="new", kind="new"}', values: 0x5 1x20 }
      - { series: 'liquid_drifts_total{job="recalled", kind="recalled"}', values: 0x5 1x20 }
      - { series: 'liquid_drifts_total{job="restarted", kind="new"}', values: 3x5 0x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples: [{ labels: '{alertname="LiquidDrift", job="new"}', value: 1 }]
      - { expr: *firing, eval_time: 20m }

  - name: novelty is averaged over all replicas
    interval: 1m
    input_series:
      - { series: 'liquid_novelty_ratio_count{job="novel"}', values: 0+100x20 }
      - { series: 'liquid_novelty_ratio_sum{job="novel"}', values: 0+80x20 }
      - { series: 'liquid_novelty_ratio_count{job="mostly-familiar", instance="a"}', values: 0+100x20 }
      - { series: 'liquid_novelty_ratio_sum{job="mostly-familiar", instance="a"}', values: 0+80x20 }
      - { series: 'liquid_novelty_ratio_count{job="mostly-familiar", instance="b"}', values: 0+900x20 }
      - { series: 'liquid_novelty_ratio_sum{job="mostly-familiar", instance="b"}', values: 0+9x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{ labels: '{alertname="LiquidUnfamiliarTraffic", job="novel"}', value: 1 }]

  - name: the lag alert fires while lag grows, and the stall alert only without progress
    interval: 1m
    input_series:
      - { series: 'liquid_lag_messages{job="slow", partition="0"}', values: 600+10x20 }
      - { series: 'liquid_lag_messages{job="slow", partition="1"}', values: 600+10x20 }
      - { series: 'liquid_step_duration_seconds_count{job="slow"}', values: 0+50x20 }
      - { series: 'liquid_lag_messages{job="catching-up", partition="0"}', values: 9000-100x20 }
      - { series: 'liquid_step_duration_seconds_count{job="catching-up"}', values: 0+50x20 }
      - { series: 'liquid_lag_messages{job="stalled", partition="0"}', values: 7x20 }
      - { series: 'liquid_step_duration_seconds_count{job="stalled"}', values: 50x20 }
      - { series: 'liquid_lag_messages{job="idle", partition="0"}', values: 0x20 }
      - { series: 'liquid_step_duration_seconds_count{job="idle"}', values: 50x20 }
      - { series: 'liquid_lag_messages{job="reading-unlabelled-rows", partition="0"}', values: 900-10x20 }
      - { series: 'liquid_step_duration_seconds_count{job="reading-unlabelled-rows"}', values: 50x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="LiquidFallingBehind", job="slow"}', value: 1 }
          - { labels: '{alertname="LiquidTrainerStalled", job="stalled"}', value: 1 }

  - name: the no-trainer alert fires for a job with only followers or no targets, and not for a failover
    interval: 1m
    input_series:
      - { series: 'up{job="liquid-failover", instance="a"}', values: 1x3 0x10 }
      - { series: 'up{job="liquid-failover", instance="b"}', values: 1x14 }
      - { series: 'liquid_role{job="liquid-failover", instance="a", role="trainer"}', values: 1x3 stale }
      - { series: 'liquid_role{job="liquid-failover", instance="b", role="trainer"}', values: 0x4 1x9 }
      - { series: 'up{job="liquid-followers"}', values: 1x14 }
      - { series: 'liquid_role{job="liquid-followers", role="trainer"}', values: 0x14 }
      - { series: 'up{job="liquid-down"}', values: 0x14 }
      - { series: 'up{job="unrelated"}', values: 0x14 }
    promql_expr_test:
      - expr: &all_firing 'group by (alertname, job) (ALERTS{alertstate="firing"})'
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="LiquidNoTrainer", job="liquid-followers"}', value: 1 }
          - { labels: '{alertname="LiquidNoTrainer", job="liquid-down"}', value: 1 }
      - expr: *all_firing
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="LiquidNoTrainer"}', value: 1 }]

  - name: one rejected message or failed snapshot fires, and old rejections and isolated HTTP rejections do not
    interval: 1m
    input_series:
      - { series: 'liquid_rejected_total{job="one", source="log", reason="malformed"}', values: 0x5 1x5 }
      - { series: 'liquid_rejected_total{job="old", source="log", reason="malformed"}', values: 9x10 }
      - { series: 'liquid_rejected_total{job="isolated", source="http", reason="not_found"}', values: 0x5 1x5 }
      - { series: 'liquid_rejected_total{job="bad-client", source="http", reason="invalid"}', values: 0+20x10 }
      - { series: 'liquid_snapshots_total{job="full-disk", outcome="failed"}', values: 0x5 1x5 }
      - { series: 'liquid_snapshots_total{job="saving", outcome="saved"}', values: 0+30x10 }
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - { labels: '{alertname="LiquidRejects", job="one"}', value: 1 }
          - { labels: '{alertname="LiquidRejects", job="bad-client"}', value: 1 }
          - { labels: '{alertname="LiquidSnapshotsFailing", job="full-disk"}', value: 1 }

  - name: a long outage fires, and a broker's restart does not
    interval: 1m
    input_series:
      - { series: 'liquid_staleness_seconds{job="outage"}', values: 0+60x10 }
      - { series: 'liquid_log_up{job="outage"}', values: 1 0x9 }
      - { series: 'liquid_staleness_seconds{job="restart"}', values: 1x4 70 1x4 }
      - { series: 'liquid_log_up{job="restart"}', values: 1x4 0 1x4 }
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="LiquidReplicaStale", job="outage"}', value: 1 }
          - { labels: '{alertname="LiquidLogUnreachable", job="outage"}', value: 1 }

  - name: sustained label problems fire, and so does a loss in the label join
    interval: 1m
    input_series:
      - { series: 'liquid_label_problem{job="no-labels", problem="stopped"}', values: 1x20 }
      - { series: 'liquid_label_problem{job="positives", problem="one_class"}', values: 1x20 }
      - { series: 'liquid_label_problem{job="transient", problem="one_class"}', values: 0x15 1x5 }
      - { series: 'liquid_late_labels_total{job="full", outcome="evicted"}', values: 0+5x20 }
      - { series: 'liquid_late_labels_total{job="expired", outcome="expired"}', values: 0x15 1x5 }
      - { series: 'liquid_late_labels_total{job="healthy", outcome="defaulted"}', values: 0+500x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="LiquidLabelsStopped", job="no-labels"}', value: 1 }
          - { labels: '{alertname="LiquidLabelsOneClass", job="positives"}', value: 1 }
          - { labels: '{alertname="LiquidLabelJoinLoss", job="full"}', value: 1 }
          - { labels: '{alertname="LiquidLabelJoinLoss", job="expired"}', value: 1 }

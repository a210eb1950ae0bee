groups:
  - name: varek
    rules:
      - alert: VarekDaemonDown
        expr: up{job="varek"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The VAREK daemon on {{ $labels.instance }} does not answer"
          description: Live runs stay confined, but only root can start new ones on the bpf backend.
      - alert: VarekCertificateRejected
        expr: increase(varek_certificates_rejected_total[10m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "The checker rejected a certificate on {{ $labels.instance }}"
          description: The call or table was refused. Either the solver has a bug, or a client forged a table.
      - alert: VarekRingFull
        expr: increase(varek_ring_full_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "Calls on {{ $labels.instance }} were refused for want of room to record them"
          description: A warden was stopped, or starved of CPU, while its run went on.
      - alert: VarekRunsStalled
        expr: rate(varek_ring_stalled_seconds_total[5m]) > 0.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Runs on {{ $labels.instance }} are waiting for their records to be written"
          description: Check the disk that holds the log folder, or use `record refusals` for the busiest jobs.
      - alert: VarekSlowEscalations
        expr: histogram_quantile(0.9, sum by (instance, le) (rate(varek_escalation_seconds_bucket[5m]))) > 0.005
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A tenth of mediated calls on {{ $labels.instance }} take over 5 ms"
          description: The host is short of CPU, or the files are on slow storage.
      - alert: VarekManyRefusals
        expr: sum by (instance) (rate(varek_verdicts_total{verdict!="SATISFIED"}[5m])) > 50
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Runs on {{ $labels.instance }} are refused over 50 calls a second"
          description: "`varek runs` shows which, and `varek refusals RUN` shows by which rule."
      - alert: VarekWardensDying
        expr: increase(varek_runs_orphaned_total[15m]) > 10
        labels:
          severity: warning
        annotations:
          summary: "Wardens on {{ $labels.instance }} are ending without closing their runs"
          description: Their agents died with them, and their streams have no end.

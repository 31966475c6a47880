# Alert rules for "sandboxctl metrics". See docs/metrics.md.
groups:
  - name: sandbox-shim
    rules:
      - alert: SandboxShimKeeperLost
        expr: increase(sandbox_shim_lost_keepers_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A keeper died on {{ $labels.instance }}, and its pod with it.
          action: Find the pod with 'sandboxctl exits -A --failed --since 1h', and what killed the keeper in the kernel's log.
      - alert: SandboxShimServerRestarting
        expr: increase(sandbox_shim_server_restarts_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: The shim's server keeps restarting on {{ $labels.instance }}. Containers run on.
          action: Read the server's log under containerd.sock.sandbox. If this began with an upgrade, go back.
      - alert: SandboxShimKeepersUnserved
        expr: sandbox_shim_unserved_keepers > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Pods on {{ $labels.instance }} have no server, so calls to them wait.
          action: Run 'sandboxctl doctor', and follow its remedy.
      - alert: SandboxShimRefusingCreates
        # The cause "container" is mostly a user's mistake, such as a missing program.
        expr: increase(sandbox_shim_refused_creates_total{cause!="container"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The shim on {{ $labels.instance }} refuses new containers, with the cause {{ $labels.cause }}.
          action: Run 'sandboxctl doctor'. The error itself is in the pod's events and in containerd's log.
      - alert: SandboxShimEventsUndelivered
        expr: sandbox_shim_oldest_undelivered_event_age_seconds > 300
        labels: {severity: warning}
        annotations:
          summary: containerd on {{ $labels.instance }} has not taken an event for five minutes.
          action: Start or restart containerd. The events are kept until it returns.
      - alert: SandboxShimOutputPilingUp
        expr: sandbox_shim_spooled_bytes > 32 * 1024 * 1024
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Nobody is reading some containers' output on {{ $labels.instance }}.
          action: Find them with 'sandboxctl status', and bring their reader back before they reach spool_limit.
      - alert: SandboxShimExitsUnwritten
        expr: sandbox_shim_ledger_faults{kind="unwritten"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The ledger on {{ $labels.instance }} cannot be written. Containers run all the same, but a reboot would lose their records.
          action: Repair the disk that 'sandboxctl doctor' names. The shim keeps trying.
      - alert: SandboxShimLedgerDamaged
        expr: sandbox_shim_ledger_faults{kind=~"unreadable|set_aside"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The ledger on {{ $labels.instance }} has damaged records.
          action: Check the disk, then delete the files that 'sandboxctl doctor' names and those in the ledger's damaged directory.
      - alert: SandboxShimHandlerMissing
        expr: sandbox_shim_handler_missing > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: containerd on {{ $labels.instance }} has lost the shim's handler. Pods that name it cannot start, and fail their exec probes.
          action: Delete the chart's pod on that node, which puts the handler back. Then find the tool that rewrote containerd's configuration.
      - alert: SandboxShimMetricsIncomplete
        expr: sandbox_shim_source_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.source }} on {{ $labels.instance }} cannot be read, so other alerts cannot fire.
          action: Run 'sandboxctl metrics' on the node, which prints the cause.

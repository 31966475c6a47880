# Run by "make test-alerts". One node has every fault, and the other has only been upgraded.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'sandbox_shim_lost_keepers_total{instance="bad"}', values: 0x10 1x10}
      - {series: 'sandbox_shim_lost_keepers_total{instance="good"}', values: 7x20}
      - {series: 'sandbox_shim_server_restarts_total{instance="bad"}', values: 0+1x20}
      - {series: 'sandbox_shim_server_restarts_total{instance="good"}', values: 0x10 1x10}
      - {series: 'sandbox_shim_unserved_keepers{instance="bad"}', values: 1x20}
      - {series: 'sandbox_shim_unserved_keepers{instance="good"}', values: 0x19 9}
      - {series: 'sandbox_shim_refused_creates_total{instance="bad",cause="settings"}', values: 0x18 1 1}
      - {series: 'sandbox_shim_refused_creates_total{instance="good",cause="settings"}', values: 0 40x19}
      - {series: 'sandbox_shim_refused_creates_total{instance="good",cause="container"}', values: 0+5x20}
      - {series: 'sandbox_shim_oldest_undelivered_event_age_seconds{instance="bad"}', values: 0+60x20}
      - {series: 'sandbox_shim_oldest_undelivered_event_age_seconds{instance="good"}', values: 0x19 20}
      - {series: 'sandbox_shim_spooled_bytes{instance="bad"}', values: 50000000x20}
      - {series: 'sandbox_shim_spooled_bytes{instance="good"}', values: 0x19 50000000}
      - {series: 'sandbox_shim_ledger_faults{instance="bad",kind="unwritten"}', values: 1x20}
      - {series: 'sandbox_shim_ledger_faults{instance="bad",kind="set_aside"}', values: 1x20}
      - {series: 'sandbox_shim_ledger_faults{instance="good",kind="unwritten"}', values: 0x19 1}
      - {series: 'sandbox_shim_handler_missing{instance="bad"}', values: 1x20}
      - {series: 'sandbox_shim_handler_missing{instance="good"}', values: 0x18 1 1}
      - {series: 'sandbox_shim_source_up{instance="bad",source="ledger"}', values: 0x20}
      - {series: 'sandbox_shim_source_up{instance="good",source="server"}', values: 1x19 0}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{instance="bad"}', value: 10}
      - expr: count by (instance, cause) (ALERTS{alertname="SandboxShimRefusingCreates"})
        eval_time: 20m
        exp_samples:
          - {labels: '{instance="bad",cause="settings"}', value: 1}

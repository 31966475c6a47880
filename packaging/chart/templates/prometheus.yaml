{{- $monitor := .Values.metrics.podMonitor | default dict }}
{{- $rule := .Values.metrics.prometheusRule | default dict }}
{{- if $monitor.enabled }}
{{- if not .Values.metrics.enabled }}{{ fail "metrics.podMonitor.enabled needs metrics.enabled" }}{{ end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (include "sandbox.labels" . | fromYaml) ($monitor.labels | default dict) | toJson }}
spec:
  selector:
    matchLabels: {{- include "sandbox.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # The alerts name the instance, and a pod's address would not say which node that is.
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
{{- end }}
{{- if $rule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (include "sandbox.labels" . | fromYaml) ($rule.labels | default dict) | toJson }}
spec: {{ .Files.Get "alerts.yml" | fromYaml | toJson }}
{{- end }}

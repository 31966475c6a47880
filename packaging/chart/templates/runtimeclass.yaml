{{- if .Values.containerd.stockHandler }}
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: {{ include "sandbox.ownClass" . }}
  labels: {{- include "sandbox.labels" . | nindent 4 }}
handler: {{ .Values.containerd.stockHandler | quote }}
{{- end }}
{{- if eq .Values.state "installed" }}
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: sandbox
  labels: {{- include "sandbox.labels" . | nindent 4 }}
handler: sandbox
scheduling:
  nodeSelector:
    sandboxshim.github.io/ready: "true"
{{- end }}

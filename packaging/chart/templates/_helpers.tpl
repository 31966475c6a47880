{{/*
"helm upgrade --reuse-values" brings none of this chart's defaults, so each value that an earlier
chart lacked must do without: it is off by default, or read with dig.
*/}}

{{- define "sandbox.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "sandbox.labels" -}}
{{ include "sandbox.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | replace "+" "_" | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The agent goes at a removal, which it would block wherever it runs under the shim. */}}
{{- define "sandbox.hasAgent" -}}
{{ if and (dig "agent" "enabled" true .Values.AsMap) (eq .Values.state "installed") }}yes{{ end }}
{{- end }}

{{/* What all containers have. */}}
{{- define "sandbox.container" -}}
image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion | replace "+" "_" }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
resources: {{ toJson .Values.resources }}
{{- end }}

{{/* The kubelet would expand $(NAME) in an argument, and make one dollar sign of two. */}}
{{- define "sandbox.argument" -}}
{{ replace "$" "$$" . | quote }}
{{- end }}

{{- define "sandbox.startupTaint" -}}
{{ dig "startupTaint" "startup-taint.cluster-autoscaler.kubernetes.io/sandbox" .Values.AsMap }}
{{- end }}

{{/* Another choice of nodes begins the turns anew, so that a failed node which is left out stops the others no longer. */}}
{{- define "sandbox.turns" -}}
{{ .Release.Name }}-turns-{{ list (.Values.nodeSelector | default dict) (.Values.affinity | default dict) (.Values.tolerations | default list) | toJson | sha256sum | trunc 8 }}
{{- end }}

{{/* A RuntimeClass's handler cannot be changed, so another handler gets another class. */}}
{{- define "sandbox.ownClass" -}}
sandbox-installer-{{ .Values.containerd.stockHandler }}
{{- end }}

{{/* From 1.30 on, Kubernetes has admission policies, and a pod's token names its node. */}}
{{- define "sandbox.hasPolicy" -}}
{{ if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}yes{{ end }}
{{- end }}

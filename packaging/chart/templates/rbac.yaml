# The account is the installer's alone, and policy.yaml narrows its rights to its own node and pod.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sandbox.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sandbox-installer
  labels: {{- include "sandbox.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, watch, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sandbox-installer
  labels: {{- include "sandbox.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sandbox-installer}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name | quote }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sandbox-installer
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sandbox.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ include "sandbox.turns" . | quote }}], verbs: [get, patch]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ .Release.Name | quote }}], verbs: [get]}
  {{- if eq .Values.state "removed" }}
  # Where the shim was the default, the installer's own pod is a task that blocks the removal.
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sandbox-installer
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sandbox.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sandbox-installer}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name | quote }}, namespace: {{ .Release.Namespace | quote }}}

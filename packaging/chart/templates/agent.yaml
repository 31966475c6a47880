{{- if include "sandbox.hasAgent" . }}
{{- $name := print .Release.Name "-agent" }}
{{- $events := dig "agent" "events" true .Values.AsMap }}
{{- /* The instance differs from the installer's, so that a selector picks one kind of pod. */}}
{{- $selector := dict "app.kubernetes.io/name" .Chart.Name "app.kubernetes.io/instance" $name }}
{{- $labels := merge (dict) $selector (include "sandbox.labels" . | fromYaml) }}
{{- $feed := "/run/containerd-shim-sandbox-agent/feed" }}
# A pod has one account, so the agent needs a pod of its own to be without the installer's rights.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{ toJson $selector }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels: {{ merge (dict) $labels (.Values.podLabels | default dict) | toJson }}
      annotations: {{ .Values.podAnnotations | default dict | toJson }}
    spec:
      {{- if .Values.containerd.stockHandler }}
      runtimeClassName: {{ include "sandbox.ownClass" . }}
      {{- end }}
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: false
      hostNetwork: {{ .Values.hostNetwork | default false }}
      dnsPolicy: Default
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector | toJson }}
      {{- with .Values.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      tolerations: {{ append (.Values.tolerations | default list) (dict "key" (include "sandbox.startupTaint" .) "operator" "Exists") | toJson }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      containers:
        - name: agent
          {{- include "sandbox.container" . | nindent 10 }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65533 # The container "metrics" sees every process, and could read the token of one that had its user.
            runAsGroup: 65533
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          command: [sandbox-agent, --events={{ $events }}]
          volumeMounts:
            - {name: feed, mountPath: {{ $feed }}, readOnly: true}
            {{- if $events }}
            - {name: credentials, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            {{- end }}
      volumes:
        # It holds only the socket on which the installer sends what it reads in the ledger.
        - name: feed
          hostPath: {path: {{ $feed }}, type: DirectoryOrCreate}
        {{- if $events }}
        - name: credentials
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
        {{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
{{- if $events }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sandbox-agent
  labels: {{ toJson $labels }}
rules:
  # A patch counts a repeat.
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sandbox-agent
  labels: {{ toJson $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sandbox-agent}
subjects:
  - {kind: ServiceAccount, name: {{ $name | quote }}, namespace: {{ .Release.Namespace | quote }}}
{{- if include "sandbox.hasPolicy" . }}
---
# Without this, one node's token could rewrite any Event, or speak for the kubelet or another node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sandbox-agent
  labels: {{ toJson $labels }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [events]}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}"
  validations:
    - message: the agent may write only its own Events
      expression: >-
        [object, oldObject].all(e, e == null || e.?source.?component.orValue("") == "sandbox-agent" &&
        e.source.host == request.userInfo.extra["authentication.kubernetes.io/node-name"][0])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sandbox-agent
  labels: {{ toJson $labels }}
spec: {policyName: sandbox-agent, validationActions: [Deny]}
{{- end }}
{{- end }}
{{- end }}

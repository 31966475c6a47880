{{- $socket := eq .Values.preset "containerd" | ternary "/run/containerd/containerd.sock" "/run/k3s/containerd/containerd.sock" }}
{{- $taint := include "sandbox.startupTaint" . }}
{{- $settings := "" }}
{{- range $key, $value := .Values.settings }}
{{- $settings = printf "%s%s = %s\n" $settings $key (toJson $value) }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sandbox.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "sandbox.selector" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels: {{ merge (include "sandbox.labels" . | fromYaml) (.Values.podLabels | default dict) | toJson }}
      annotations: {{ merge (dict "kubectl.kubernetes.io/default-container" "node") (.Values.podAnnotations | default dict) | toJson }}
    spec:
      {{- if .Values.containerd.stockHandler }}
      runtimeClassName: {{ include "sandbox.ownClass" . }}
      {{- end }}
      serviceAccountName: {{ .Release.Name }}
      automountServiceAccountToken: false
      hostPID: true
      hostNetwork: {{ .Values.hostNetwork | default false }}
      dnsPolicy: Default
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector | toJson }}
      {{- with .Values.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      tolerations: {{ append (.Values.tolerations | default list) (dict "key" $taint "operator" "Exists") | toJson }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      # Time for a restart of containerd that is under way, the trial pod, and the way back.
      terminationGracePeriodSeconds: {{ mul .Values.containerd.restartTimeoutSeconds 3 | add 60 }}
      containers:
        # The installer. It works in the namespaces of the node's pid 1, and listens on no network.
        - name: node
          {{- include "sandbox.container" . | nindent 10 }}
          securityContext: {privileged: true}
          env:
            - {name: CONTAINERD_ADDRESS, value: {{ .Values.containerd.address | default $socket | quote }}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          args:
            - {{ eq .Values.state "installed" | ternary "install" "remove" }}
            - --rancher={{ ne .Values.preset "containerd" }}
            - --default={{ .Values.defaultRuntime }}
            - --recover={{ .Values.recover }}
            - {{ print "--bin-dir=" .Values.containerd.binDir | include "sandbox.argument" }}
            - --restart-timeout={{ .Values.containerd.restartTimeoutSeconds }}s
            {{- with .Values.containerd.configTemplate }}
            - {{ print "--config-template=" . | include "sandbox.argument" }}
            {{- end }}
            {{- with .Values.containerd.restartCommand }}
            - {{ print "--restart-command=" . | include "sandbox.argument" }}
            {{- end }}
            {{- with $settings }}
            - {{ print "--settings=" . | include "sandbox.argument" }}
            {{- end }}
            - --node=$(NODE_NAME)
            - --namespace={{ .Release.Namespace }}
            - --pod=$(POD_NAME)
            - --daemonset={{ .Release.Name }}
            - --turns={{ include "sandbox.turns" . }}
            - --startup-taint={{ $taint }}
            {{- if include "sandbox.hasAgent" . }}
            - --feed-agent
            {{- end }}
            {{- if .Values.metrics.enabled }}
            - --metrics-port={{ .Values.metrics.port }}
            {{- end }}
          # The pod is ready when the work is done. A turn may be long in coming, so the kubelet never gives up.
          startupProbe:
            exec: {command: [sandbox-installer, done]}
            periodSeconds: 5
            timeoutSeconds: 30
            failureThreshold: 2147483647
          volumeMounts:
            - {name: credentials, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
        {{- if .Values.metrics.enabled }}
        - name: metrics
          {{- include "sandbox.container" . | nindent 10 }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          args: [forward, --ip=$(POD_IP), --metrics-port={{ .Values.metrics.port }}]
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          readinessProbe:
            tcpSocket: {port: metrics}
        {{- end }}
      volumes:
        - name: credentials
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
---
# The installers keep a key here for each node that has a turn.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "sandbox.turns" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sandbox.labels" . | nindent 4 }}

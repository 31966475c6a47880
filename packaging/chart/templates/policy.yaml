{{- if include "sandbox.hasPolicy" . }}
# RBAC cannot say "its own". Without this, one node's token could relabel or cordon every other.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sandbox-installer
  labels: {{- include "sandbox.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: installer
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}"
  variables:
    - {name: label, expression: '"sandboxshim.github.io/ready"'}
    - {name: labels, expression: 'object.metadata.?labels.orValue({})'}
    - {name: oldLabels, expression: 'oldObject.metadata.?labels.orValue({})'}
    - {name: spec, expression: dyn(object.spec)}
    - {name: oldSpec, expression: dyn(oldObject.spec)}
    - {name: taints, expression: 'object.spec.?taints.orValue([])'}
    - {name: oldTaints, expression: 'oldObject.spec.?taints.orValue([])'}
  validations:
    - message: the installer may change only its own node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][0].orValue("") == object.metadata.name
    - message: the installer may change only its own label
      expression: >-
        object.metadata.?annotations == oldObject.metadata.?annotations &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        variables.labels.all(k, k == variables.label || k in variables.oldLabels && variables.oldLabels[k] == variables.labels[k]) &&
        variables.oldLabels.all(k, k == variables.label || k in variables.labels)
    - message: the installer may change nothing in a node's spec but to lift the startup taint
      expression: >-
        variables.spec.all(k, k == "taints" || k in variables.oldSpec && variables.oldSpec[k] == variables.spec[k]) &&
        variables.oldSpec.all(k, k == "taints" || k in variables.spec) &&
        (variables.taints == variables.oldTaints ||
        variables.taints == variables.oldTaints.filter(t, t.key != "{{ include "sandbox.startupTaint" . }}"))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sandbox-installer-pod
  labels: {{- include "sandbox.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
  matchConditions:
    - name: installer
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}"
  validations:
    - message: the installer may delete only its own pod
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/pod-name"][0].orValue("") == oldObject.metadata.name
{{- range list "sandbox-installer" "sandbox-installer-pod" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
  labels: {{- include "sandbox.labels" $ | nindent 4 }}
spec: {policyName: {{ . }}, validationActions: [Deny]}
{{- end }}
{{- end }}

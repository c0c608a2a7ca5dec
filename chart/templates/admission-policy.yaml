{{- if eq .Values.api "dra" }}
{{- $policy := list . "own-node" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- include "gpu-dra.clusterMetadata" $policy | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        resources: [resourceslices]
        operations: [CREATE, UPDATE, DELETE]
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes/status], operations: [UPDATE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [events], operations: [CREATE]}
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments], operations: [CREATE, DELETE]}
  matchConditions:
    - name: from-the-plugin
      expression: >-
        request.userInfo.username ==
        'system:serviceaccount:{{ .Release.Namespace }}:{{ include "gpu-dra.serviceAccountName" . }}'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: objects
      expression: "[dyn(object), dyn(oldObject)].filter(o, o != null)"
  validations:
    - expression: variables.node != ''
      reason: Forbidden
      message: this account may write only with the token of a pod on a node
    - expression: >-
        request.resource.resource != 'resourceslices' || variables.objects.all(slice,
        slice.spec.driver == 'gpu.nvidia.com' && slice.spec.?nodeName.orValue('') == variables.node)
      reason: Forbidden
      messageExpression: "'a pod on ' + variables.node + ' may write only the gpu.nvidia.com slices of that node'"
    - expression: request.resource.resource != 'nodes' || request.name == variables.node
      reason: Forbidden
      messageExpression: "'a pod on ' + variables.node + ' may write only the status of that node'"
    - expression: >-
        request.resource.resource != 'events' || variables.objects.all(event,
        event.involvedObject.?kind.orValue('') == 'Node' &&
        event.involvedObject.?name.orValue('') == variables.node)
      reason: Forbidden
      messageExpression: "'a pod on ' + variables.node + ' may write only events about that node'"
    - expression: >-
        request.resource.resource != 'deployments' || variables.objects.all(daemon,
        daemon.metadata.name.startsWith('mps-control-daemon-') &&
        daemon.spec.template.metadata.labels[?'app.kubernetes.io/name'].orValue('') == 'gpu-dra-mps' &&
        daemon.spec.template.spec.?nodeName.orValue('') == variables.node)
      reason: Forbidden
      messageExpression: "'a pod on ' + variables.node + ' may write only the MPS daemons of that node'"
    {{- /* Or the right to start a pod would reach every account and Secret in the namespace. */}}
    - expression: >-
        request.resource.resource != 'deployments' || request.operation != 'CREATE' ||
        [dyn(object).spec.template.spec].all(pod,
        pod.?serviceAccountName.orValue('') == '{{ include "gpu-dra.serviceAccountName" . }}' &&
        pod.?imagePullSecrets.orValue([]).all(secret,
        {{ .Values.imagePullSecrets | default list | toJson }}.exists(ours, dyn(ours).name == secret.name)) &&
        pod.?volumes.orValue([]).all(volume, has(volume.hostPath)) && !has(pod.initContainers) &&
        pod.containers.all(c, !has(c.envFrom) && c.?env.orValue([]).all(e, !has(e.valueFrom))))
      reason: Forbidden
      message: an MPS daemon may have only the plugin's account and pull secrets, host paths and plain variables
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- include "gpu-dra.clusterMetadata" $policy | nindent 2 }}
spec:
  policyName: {{ include "gpu-dra.clusterName" $policy }}
  validationActions: [Deny]
{{- end }}

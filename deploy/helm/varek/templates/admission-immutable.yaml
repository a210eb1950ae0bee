# In every namespace: an annotation added later would claim a confinement that the pod does not have.
# A pod's status and its binding to a node can carry annotations too.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "varek.named" (list . "immutable") | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/binding, bindings]}
  variables:
    - name: after
      expression: object.metadata.?annotations.orValue({})
    - name: before
      expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
  validations:
    - expression: >-
        [variables.before, variables.after].all(side, side.all(key,
          !key.startsWith('varek.dev/') || variables.before[?key] == variables.after[?key]))
      message: a pod's varek.dev annotations cannot be added, changed or removed; replace the pod
    # One that comes before the pod is scheduled could choose another runtime. A binding does not show its pod.
    - expression: >-
        oldObject != null && !('varek.dev/policy' in variables.before) || variables.after.all(key,
          key in variables.before || !key.matches('{{ include "varek.runtimeAnnotation" . }}'))
      message: the runtime's own annotations cannot be added to a confined pod, or through a binding
---
{{ include "varek.binding" (list . "immutable") }}

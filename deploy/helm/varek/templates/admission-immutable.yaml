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
---
{{ include "varek.binding" (list . "immutable") }}

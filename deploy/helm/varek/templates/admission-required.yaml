# Pods that were there before the label can still be changed and deleted, but gain no containers.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "varek.named" (list . "required") | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      # A mistyped value must not lift the requirement.
      matchExpressions:
        - {key: varek.dev/policy-required, operator: Exists}
        - {key: varek.dev/policy-required, operator: NotIn, values: ["false"]}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
  validations:
    - expression: "'varek.dev/policy' in object.metadata.?annotations.orValue({})"
      message: this namespace requires VAREK; name a VarekPolicy in the annotation varek.dev/policy
---
{{ include "varek.binding" (list . "required") }}

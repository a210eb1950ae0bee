apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: varekpolicies.varek.dev
spec:
  group: varek.dev
  scope: Namespaced
  names: {kind: VarekPolicy, plural: varekpolicies, singular: varekpolicy, categories: [varek]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Dry run, type: boolean, jsonPath: .spec.dryRun}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: The policy of the pods that name it in the annotation varek.dev/policy. It is read as each container starts.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [policy]
              properties:
                policy:
                  description: The policy's text. Its paths are the container's.
                  type: string
                  minLength: 1
                  maxLength: 1048576
                dryRun:
                  description: Only record what the policy would refuse.
                  type: boolean
                  default: false
                flowPolicy:
                  description: The text of a flow policy, which gates the pod's plan.
                  type: string
                  maxLength: 1048576
                trustBundle:
                  description: The certificates, in PEM, by which the proxy verifies the servers that it inspects.
                  type: string
                  maxLength: 1048576

apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: varekplans.varek.dev
spec:
  group: varek.dev
  scope: Namespaced
  names: {kind: VarekPlan, plural: varekplans, singular: varekplan, categories: [varek]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: The plan that holds the pods which name it in the annotation varek.dev/plan.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [plan]
              properties:
                plan:
                  description: The plan's text.
                  type: string
                  minLength: 1
                  maxLength: 1048576

apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "varek.named" (list . "node") | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
---
# A node reads single objects by name. It cannot list, watch or write.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "varek.named" (list . "node") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  - {apiGroups: [varek.dev], resources: [varekpolicies, varekplans], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "varek.named" (list . "node") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Release.Name }}-node}
{{ include "varek.subjects" . }}
---
# Bound one namespace at a time, never for the cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "varek.named" (list . "tokens") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
{{- range .Values.onBehalfOf.namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "varek.named" (list $ "tokens") | nindent 2 }}
  namespace: {{ . | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $.Release.Name }}-tokens}
{{ include "varek.subjects" $ }}
{{- end }}

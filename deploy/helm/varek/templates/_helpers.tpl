{{/* Prometheus takes the job's name from the first of these, and the alerts expect "varek". */}}
{{- define "varek.selector" -}}
app.kubernetes.io/name: varek
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "varek.labels" -}}
{{ include "varek.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* An object's name and labels. Takes the root context and the name's ending. */}}
{{- define "varek.named" -}}
name: {{ (index . 0).Release.Name }}-{{ index . 1 }}
labels:
  {{- include "varek.labels" (index . 0) | nindent 2 }}
{{- end }}

{{- define "varek.subjects" -}}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-node, namespace: {{ .Release.Namespace | quote }}}
{{- end }}

{{/* Puts an admission policy in force in every namespace. Takes what varek.named takes. */}}
{{- define "varek.binding" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "varek.named" . | nindent 2 }}
spec:
  policyName: {{ (index . 0).Release.Name }}-{{ index . 1 }}
  validationActions: [Deny]
{{- end }}

{{/* Matches the annotations that a runtime writes, or obeys. */}}
{{- define "varek.runtimeAnnotation" -}}
^(io[.]kubernetes[.](cri|cri-o|pod|container)[.]|seccomp-profile[.]kubernetes[.]cri-o[.]io/|run[.]oci[.]|module[.]wasm[.]image/|org[.]systemd[.]property[.])
{{- end }}

{{/* A repository that ends in a tag or a digest is whole already. */}}
{{- define "varek.image" -}}
{{- $repository := required "set image.repository to where you pushed the image" .Values.image.repository -}}
{{- if not (regexMatch ":[^/]+$" $repository) -}}
{{- $repository = printf "%s:%s" $repository (default .Chart.AppVersion .Values.image.tag) -}}
{{- else if .Values.image.tag -}}
{{- fail "image.repository has a tag or a digest already; leave image.tag out" -}}
{{- end -}}
image: {{ quote $repository }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

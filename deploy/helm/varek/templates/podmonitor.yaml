{{- if and .Values.podMonitor.enabled .Values.daemon.enabled (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor") }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "varek.named" (list . "node") | nindent 2 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "varek.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: metrics, path: /metrics, interval: {{ .Values.podMonitor.interval }}}
{{- end }}

{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "epd.name" . }}
  labels:
    {{- include "epd.labels" . | nindent 4 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "epd.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: metrics, interval: 10s}
{{- end }}

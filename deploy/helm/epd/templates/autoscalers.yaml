{{- range $role, $_ := include "epd.services" . | fromYaml }}
{{- with (get $.Values $role).autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "epd.name" $ }}-{{ $role }}
  labels:
    {{- include "epd.labels" $ | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "epd.name" $ }}-{{ $role }}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    {{- with .cpuUtilization }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ . }}}
    {{- end }}
    {{- range $metric, $target := .targets }}
    - type: Pods
      pods:
        metric: {name: {{ $metric }}}
        target: {type: AverageValue, averageValue: {{ toJson $target | trimAll "\"" | quote }}}
    {{- end }}
  {{- if .behavior }}
  behavior: {{ toJson .behavior }}
  {{- else }}
  # A worker takes minutes to come back, and its cache leaves with it.
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}

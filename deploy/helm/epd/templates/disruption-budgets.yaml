{{- range $role, $_ := include "epd.services" . | fromYaml }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "epd.name" $ }}-{{ $role }}
  labels:
    {{- include "epd.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ dig "maxUnavailable" 1 (get $.Values $role) | toJson }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "epd.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
{{- end }}

{{- /* Ports go by number, since not every network plugin resolves their names. */}}
{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "epd.name" . }}
  labels:
    {{- include "epd.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "epd.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Any port among the release's own pods, since NIXL picks its own.
    - from:
        - podSelector:
            matchLabels:
              {{- include "epd.selector" . | nindent 14 }}
    - ports: [{port: 8000}, {port: 50051}]
      {{- with .Values.networkPolicy.gatewayFrom }}
      from: {{ toJson . }}
      {{- end }}
    - ports: [{port: 9400}]
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}

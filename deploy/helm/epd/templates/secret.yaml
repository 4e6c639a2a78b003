{{- if not .Values.secrets.existingSecret }}
{{- $name := include "epd.name" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "epd.labels" . | nindent 4 }}
data:
  {{- $given := dict "api-key" .Values.secrets.apiKey "cluster-token" "" }}
  {{- if or .Values.redis.enabled .Values.secrets.redisPassword }}
  {{- $_ := set $given "redis-password" .Values.secrets.redisPassword }}
  {{- end }}
  {{- range $key, $value := $given }}
  {{ $key }}: {{ b64enc $value | default (get $kept $key) | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
  {{- with .Values.secrets.hfToken }}
  hf-token: {{ b64enc . | quote }}
  {{- end }}
  {{- if not .Values.redis.enabled }}
  redis-url: {{ required "set secrets.redisUrl, since redis.enabled is false" .Values.secrets.redisUrl | b64enc | quote }}
  {{- end }}
{{- end }}

{{/* Leaves room for "-gateway" in 63 characters. */}}
{{- define "epd.name" -}}
{{- contains "epd" .Release.Name | ternary .Release.Name (printf "%s-epd" .Release.Name) | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{- define "epd.secretName" -}}
{{- .Values.secrets.existingSecret | default (include "epd.name" .) -}}
{{- end }}

{{- define "epd.selector" -}}
app.kubernetes.io/name: epd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "epd.labels" -}}
{{ include "epd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The topology's services, and each one's arguments to `epd`. */}}
{{- define "epd.services" -}}
gateway: [gateway]
{{- $names := dict "e" "encoder" "p" "prefill" "d" "decode" }}
{{- range splitList "/" .Values.topology }}
{{- $name := get $names (trunc -1 .) | default "decode" }}
{{ $name }}: {{ eq (len .) 1 | ternary (list $name) (list "worker" "--roles" .) | toJson }}
{{- end }}
{{- end }}

{{- define "epd.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end }}

{{- define "epd.podBasics" -}}
# A Service named epd would otherwise set EPD_PORT.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

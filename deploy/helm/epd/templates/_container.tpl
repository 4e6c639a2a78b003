{{/* These take the chart's root, with .role (a service's name) and .own (its values). */}}

{{- define "epd.env" -}}
{{- $gateway := eq .role "gateway" }}
{{- $secret := include "epd.secretName" . }}
{{- $flags := dict "model" .Values.model "host" "0.0.0.0" }}
{{- if not $gateway }}
{{- $_ := set $flags "device" (ternary "cuda" "cpu" .Values.gpu.enabled) }}
{{- end }}
{{- if and (include "epd.holdsKv" .) .Values.kvCache.hostBytes }}
{{- $_ := set $flags "kv-host-cache-bytes" .Values.kvCache.hostBytes }}
{{- end }}
{{- if and (include "epd.holdsKv" .) .Values.kvCache.existingClaim }}
{{- $flags = merge $flags (dict "kv-cache-dir" "/var/cache/epd-kv" "kv-cache-dir-bytes" .Values.kvCache.dirBytes) }}
{{- end }}
{{- if .Values.tls.existingSecret }}
{{- $flags = merge $flags (dict "tls-cert" "/etc/epd/tls/tls.crt" "tls-key" "/etc/epd/tls/tls.key" "tls-ca" "/etc/epd/tls/ca.crt") }}
{{- $_ := set $flags "tls-server-name" .Values.tls.serverName }}
{{- $_ := set $flags "tls-mutual" .Values.tls.mutual }}
{{- end }}
{{- if and $gateway .Values.gateway.tls.existingSecret }}
{{- $flags = merge $flags (dict "ssl-certfile" "/etc/epd/public-tls/tls.crt" "ssl-keyfile" "/etc/epd/public-tls/tls.key") }}
{{- end }}
{{- $fixed := dict "port" (ternary 8000 50061 $gateway) "grpc-port" 50051 "metrics-port" 9400 "drain-timeout-s" .Values.drainTimeoutSeconds "cluster-token-file" "/etc/epd/token/cluster-token" }}
{{- range $given := list .Values.flags .own.flags }}
{{- range $name, $value := $given }}
{{- if or (hasKey $fixed $name) (has $name (list "api-key" "redis" "redis-password" "ssl-certfile" "ssl-keyfile" "advertise-host")) }}
{{- fail (printf "the chart sets --%s itself: take it out of `flags`, and see values.yaml" $name) }}
{{- end }}
{{- $_ := set $flags $name $value }}
{{- end }}
{{- end }}
{{- range $name, $value := merge $flags (omit $fixed (ternary "" "grpc-port" $gateway)) }}
{{- if not (kindIs "invalid" $value) }}
- name: EPD_{{ $name | replace "-" "_" | upper }}
  {{- if kindIs "string" $value }}
  value: {{ quote $value }}
  {{- else if has $name (list "lora-modules" "served-model-name") }}{{/* a value may hold commas */}}
  value: {{ toJson $value | quote }}
  {{- else if kindIs "slice" $value }}
  value: {{ join "," $value | quote }}
  {{- else }}{{/* `quote` alone would write a large number as 1e+09 */}}
  value: {{ toJson $value | quote }}
  {{- end }}
{{- end }}
{{- end }}
- name: EPD_REDIS_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ $secret }}, key: redis-password, optional: {{ not .Values.redis.enabled }}}
{{- if .Values.redis.enabled }}
- name: EPD_REDIS
  value: redis://{{ include "epd.name" . }}-redis:6379
{{- else }}
- name: EPD_REDIS
  valueFrom:
    secretKeyRef: {name: {{ $secret }}, key: redis-url}
{{- end }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ $secret }}, key: hf-token, optional: true}
{{- if $gateway }}
- name: EPD_API_KEY
  valueFrom:
    secretKeyRef: {name: {{ $secret }}, key: api-key}
{{- else }}
- name: EPD_ADVERTISE_HOST
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
{{- end }}
{{- if include "epd.usesIpc" . }}
- name: TINI_SUBREAPER # tini is not process 1 there
  value: "1"
{{- end }}
{{- range concat .Values.env (.own.env | default list) }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "epd.probes" -}}
{{- $first := dict "grpc" (dict "port" 50061) }}
{{- if .Values.tls.existingSecret }}
{{- $first = dict "exec" (dict "command" (list "python" "-m" "epd_cli.probe" "127.0.0.1:50061")) }}
{{- end }}
{{- $later := $first }}
{{- if eq .role "gateway" }}
{{- /*
A gateway is healthy only while every role has a worker. That holds a new one back. Later it must
not count: all gateways would leave the Service at once, when they could hold the requests.
*/}}
{{- $first = dict "grpc" (dict "port" 50051) }}
{{- if .Values.gateway.tls.existingSecret }}
{{- $first = dict "httpGet" (dict "path" "/health" "port" "http" "scheme" "HTTPS") }}
{{- end }}
{{- $later = dict "tcpSocket" (dict "port" "http") }}
{{- end }}
startupProbe:
  {{- toYaml $first | nindent 2 }}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: {{ div .Values.startupTimeoutSeconds 5 }}
readinessProbe:
  {{- toYaml $later | nindent 2 }}
  periodSeconds: 10
  timeoutSeconds: 10
livenessProbe:
  {{- toYaml $later | nindent 2 }}
  periodSeconds: 20
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}

{{/* Empty, unless the role has a KV pool. */}}
{{- define "epd.holdsKv" -}}
{{- if not (has .role (list "gateway" "encoder")) }}true{{ end }}
{{- end }}

{{/* The role's ranks, and so its cards. */}}
{{- define "epd.ranks" -}}
{{- $flags := mergeOverwrite (deepCopy (.Values.flags | default dict)) (.own.flags | default dict) }}
{{- if or (get $flags "prefill-tensor-parallel-size") (get $flags "decode-tensor-parallel-size") }}
{{- fail "only `epd serve` has a size for each role: put tensor-parallel-size in prefill.flags or decode.flags" }}
{{- end }}
{{- include "epd.holdsKv" . | empty | ternary 1 (get $flags "tensor-parallel-size" | default 1) }}
{{- end }}

{{/* Empty, unless the role is to move KV by CUDA IPC. */}}
{{- define "epd.usesIpc" -}}
{{- if and .Values.gpu.ipc.resourceClaim (not .Values.gpu.ipc.enabled) }}
{{- fail "gpu.ipc.resourceClaim needs gpu.ipc.enabled" }}
{{- end }}
{{- if and .Values.gpu.enabled .Values.gpu.ipc.enabled (has .role (list "prefill" "decode")) }}true{{ end }}
{{- end }}

{{- define "epd.resources" -}}
{{- $resources := deepCopy (.own.resources | default dict) }}
{{- if and (include "epd.usesIpc" .) .Values.gpu.ipc.resourceClaim }}
{{- $_ := set $resources "claims" (list (dict "name" "cards")) }}
{{- else if and .Values.gpu.enabled (ne .role "gateway") }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource (include "epd.ranks" . | int))) }}
{{- end }}
{{- toJson $resources }}
{{- end }}

{{- define "epd.besidePeer" -}}
podAffinity:
  preferredDuringSchedulingIgnoredDuringExecution:
    - weight: 100
      podAffinityTerm:
        topologyKey: kubernetes.io/hostname
        labelSelector:
          matchLabels:
            {{- include "epd.selector" . | nindent 12 }}
            app.kubernetes.io/component: {{ eq .role "decode" | ternary "prefill" "decode" }}
{{- end }}

{{- range $role, $arguments := include "epd.services" . | fromYaml }}
{{- $own := get $.Values $role }}
{{- $gateway := eq $role "gateway" }}
{{- $scope := dict "Values" $.Values "Release" $.Release "Chart" $.Chart "role" $role "own" $own }}
{{- $kvClaim := and (include "epd.holdsKv" $scope) $.Values.kvCache.existingClaim }}
{{- $usesNccl := and $.Values.gpu.enabled (gt (include "epd.ranks" $scope | int) 1) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "epd.name" $ }}-{{ $role }}
  labels:
    {{- include "epd.labels" $ | nindent 4 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $.Values.startupTimeoutSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ $own.rollingUpdate | default (dict "maxSurge" 1 "maxUnavailable" 0) | toJson }}
  selector:
    matchLabels:
      {{- include "epd.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
  template:
    metadata:
      labels:
        {{- include "epd.labels" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $role }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9400"
        checksum/secrets: {{ omit $.Values.secrets (ternary "" "apiKey" $gateway) | toJson | sha256sum | quote }}
        {{- with $own.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "epd.podBasics" $ | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $.Values.drainTimeoutSeconds 15 }}
      {{- if and $.Values.gpu.enabled $.Values.gpu.runtimeClassName (not $gateway) }}
      runtimeClassName: {{ $.Values.gpu.runtimeClassName }}
      {{- end }}
      {{- $placing := pick $own "nodeSelector" "tolerations" "affinity" }}
      {{- if include "epd.usesIpc" $scope }}
      hostPID: true
      hostIPC: true
      {{- with $.Values.gpu.ipc.resourceClaim }}
      resourceClaims:
        - {name: cards, resourceClaimName: {{ quote . }}}
      {{- end }}
      {{- $_ := set $placing "affinity" ($own.affinity | default (include "epd.besidePeer" $scope | fromYaml)) }}
      {{- end }}
      {{- range $field, $value := $placing }}
      {{- if $value }}
      {{ $field }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "epd.selector" $ | nindent 14 }}
              app.kubernetes.io/component: {{ $role }}
      containers:
        - name: {{ $role }}
          {{- $variant := ternary "cuda" "cpu" $.Values.gpu.enabled }}
          image: {{ $.Values.image.repository }}:{{ $.Values.image.tag | default (printf "%s-%s" $.Chart.AppVersion $variant) }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: {{ toJson $arguments }}
          env:
            {{- include "epd.env" $scope | trim | nindent 12 }}
          ports:
            {{- if $gateway }}
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
            {{- else }}
            - {name: worker, containerPort: 50061}
            {{- end }}
            - {name: metrics, containerPort: 9400}
          {{- include "epd.probes" $scope | trim | nindent 10 }}
          {{- if $gateway }}
          # SIGTERM closes the port, so first let the Service stop sending to it.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          {{- end }}
          resources: {{ include "epd.resources" $scope }}
          securityContext:
            {{- include "epd.containerSecurity" $ | nindent 12 }}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/epd}
            {{- if $kvClaim }}
            - {name: kv, mountPath: /var/cache/epd-kv}
            {{- end }}
            {{- if $usesNccl }}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            - {name: tmp, mountPath: /tmp}
            - {name: token, mountPath: /etc/epd/token, readOnly: true}
            {{- if $.Values.tls.existingSecret }}
            - {name: tls, mountPath: /etc/epd/tls, readOnly: true}
            {{- end }}
            {{- if and $gateway $.Values.gateway.tls.existingSecret }}
            - {name: public-tls, mountPath: /etc/epd/public-tls, readOnly: true}
            {{- end }}
            {{- range $.Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: cache
          {{- with $.Values.cache.existingClaim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with $kvClaim }}
        - name: kv
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
        {{- if $usesNccl }}
        - name: shm # a container's own 64 MiB is too little for NCCL
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        {{- end }}
        - name: tmp
          emptyDir: {}
        - name: token
          secret:
            secretName: {{ include "epd.secretName" $ }}
            items:
              - {key: cluster-token, path: cluster-token}
        {{- with $.Values.tls.existingSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- if and $gateway $.Values.gateway.tls.existingSecret }}
        - name: public-tls
          secret: {secretName: {{ quote $.Values.gateway.tls.existingSecret }}}
        {{- end }}
        {{- range $.Values.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}

{{- /* Workers need no Service: they announce their pods' addresses in Redis. */ -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "epd.name" . }}-gateway
  labels:
    {{- include "epd.labels" . | nindent 4 }}
  {{- with .Values.gateway.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.gateway.service.type }}
  selector:
    {{- include "epd.selector" . | nindent 4 }}
    app.kubernetes.io/component: gateway
  ports:
    - name: http
      port: {{ .Values.gateway.service.httpPort }}
      targetPort: http
      {{- if .Values.gateway.tls.existingSecret }}
      appProtocol: https
      {{- end }}
    - name: grpc
      port: {{ .Values.gateway.service.grpcPort }}
      targetPort: grpc
      appProtocol: {{ empty .Values.gateway.tls.existingSecret | ternary "kubernetes.io/h2c" "tls" }}

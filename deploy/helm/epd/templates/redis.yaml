{{- /* Redis holds only hints. One replica that saves nothing is enough: requests go on without it. */}}
{{- if .Values.redis.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "epd.name" . }}-redis
  labels:
    {{- include "epd.labels" . | nindent 4 }}
spec:
  replicas: 1
  strategy:
    type: Recreate # two at once would each know half the workers
  selector:
    matchLabels:
      {{- include "epd.selector" . | nindent 6 }}
      app.kubernetes.io/component: redis
  template:
    metadata:
      labels:
        {{- include "epd.selector" . | nindent 8 }}
        app.kubernetes.io/component: redis
      annotations:
        checksum/password: {{ sha256sum .Values.secrets.redisPassword | quote }}
    spec:
      {{- include "epd.podBasics" . | nindent 6 }}
      containers:
        - name: redis
          image: {{ .Values.redis.image }}
          command: [redis-server]
          args:
            - --save
            - ""
            - --requirepass
            - $(REDIS_PASSWORD)
            - --maxmemory
            - {{ quote .Values.redis.maxmemory }}
            - --maxmemory-policy
            - allkeys-lru
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "epd.secretName" . }}, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          resources: {{ toJson .Values.redis.resources }}
          securityContext:
            {{- include "epd.containerSecurity" . | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "epd.name" . }}-redis
  labels:
    {{- include "epd.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "epd.selector" . | nindent 4 }}
    app.kubernetes.io/component: redis
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}

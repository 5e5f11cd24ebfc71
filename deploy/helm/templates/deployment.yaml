{{- include "router.check" . -}}
{{- $name := include "router.name" . -}}
{{- $values := .Values -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "router.metadata" (list . "router" "") | nindent 2 }}
spec:
  replicas: {{ int $values.replicas }}
  # A new replica turns ready once it has the ledgers, and only then does an old one stop.
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      {{- include "router.matchLabels" (list . "router") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "router.strings" (merge (include "router.labels" (list . "router") | fromYaml) $values.podLabels) | nindent 8 }}
      {{- $annotations := deepCopy $values.podAnnotations }}
      {{- with or $values.redis.url (include "router.generatedPassword" .) }}{{ $_ := set $annotations "checksum/redis" (sha256sum .) }}{{ end }}
      {{- with $annotations }}
      annotations:
        {{- include "router.strings" . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "router.podSpec" . | nindent 6 }}
      serviceAccountName: {{ include "router.serviceAccount" . | quote }}
      automountServiceAccountToken: true
      # The rest is for sending the last spans and closing.
      terminationGracePeriodSeconds: {{ addf $values.drainDelay $values.shutdownTimeout 15 | ceil | int64 }}
      {{- with $values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        {{- with $values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "router.matchLabels" (list . "router") | nindent 14 }}
        {{- end }}
      {{- with $values.extraInitContainers }}
      initContainers:
        {{- include "router.extraContainers" (list $ .) | nindent 8 }}
      {{- end }}
      containers:
        - name: router
          image: {{ include "router.image" . | quote }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          args:
            - serve
            {{- include "router.flags" . | trim | nindent 12 }}
            {{- range $values.extraArgs }}
            - {{ include "router.text" . | quote }}
            {{- end }}
          env:
            {{- include "router.podIP" . | nindent 12 }}
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            {{- range $use, $key := dict "POD" $values.podApiKey "PROBE" $values.probeApiKey }}
            {{- if ($key).secretName }}
            - name: PREFIX_ROUTER_{{ $use }}_API_KEY
              valueFrom:
                secretKeyRef:
                  name: {{ $key.secretName | quote }}
                  key: {{ $key.secretKey | default "api-key" | quote }}
            {{- end }}
            {{- end }}
            {{- if include "router.bundlesRedis" . }}
            {{- include "router.redisPassword" . | nindent 12 }}
            - name: PREFIX_ROUTER_REDIS
              value: redis://:$(REDIS_PASSWORD)@{{ $name }}-redis:6379
            {{- else if include "router.sharesLedgers" . }}
            - name: PREFIX_ROUTER_REDIS
              valueFrom:
                secretKeyRef:
                  name: {{ $values.redis.secretName | default (printf "%s-redis" $name) | quote }}
                  key: {{ $values.redis.secretKey | quote }}
            {{- end }}
            {{- with $values.tracing.endpoint }}
            - name: OTEL_EXPORTER_OTLP_ENDPOINT
              value: {{ quote . }}
            {{- end }}
            {{- if or $values.tracing.endpoint (eq $values.tracing.protocol "grpc") }}
            - name: OTEL_EXPORTER_OTLP_PROTOCOL
              value: {{ $values.tracing.protocol }}
            {{- end }}
            {{- with $values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 9090}
            {{- if $values.picker.enabled }}
            - {name: grpc-ext-proc, containerPort: 9002}
            - {name: grpc-health, containerPort: 9003}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 120
          # Patient, since a restart cuts every stream. It depends on neither the pods nor the API server.
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            {{- if $values.picker.enabled }}
            grpc: {port: 9003, service: readiness}
            {{- else }}
            httpGet: {path: /readyz, port: admin}
            {{- end }}
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: 3
          resources:
            {{- include "router.resources" . | nindent 12 }}
          {{- include "router.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if or $values.config ($values.configSecret).secretName }}
            # The whole folder: a file mounted by subPath is never updated.
            - {name: config, mountPath: /config, readOnly: true}
            {{- end }}
            {{- if $values.tls.secretName }}
            - {name: client-tls, mountPath: /client-tls, readOnly: true}
            {{- end }}
            {{- if or $values.podTls.caSecret $values.podTls.caConfigMap }}
            - {name: pod-ca, mountPath: /pod-ca, readOnly: true}
            {{- end }}
            {{- if $values.picker.tlsSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if $values.capture.enabled }}
            - {name: capture, mountPath: /capture}
            {{- end }}
            {{- with $values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- with $values.extraContainers }}
        {{- include "router.extraContainers" (list $ .) | nindent 8 }}
        {{- end }}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 64Mi}
        {{- if ($values.configSecret).secretName }}
        - name: config
          secret:
            secretName: {{ quote $values.configSecret.secretName }}
            items: [{key: {{ $values.configSecret.secretKey | default "config.yaml" | quote }}, path: config.yaml}]
        {{- else if include "router.configIsSecret" . }}
        - name: config
          secret: {secretName: {{ $name }}-config}
        {{- else if $values.config }}
        - name: config
          configMap: {name: {{ $name }}-config}
        {{- end }}
        {{- with $values.tls.secretName }}
        - name: client-tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with $values.podTls }}
        {{- if or .caSecret .caConfigMap }}
        - name: pod-ca
          {{- if .caSecret }}
          secret:
            secretName: {{ quote .caSecret }}
          {{- else }}
          configMap:
            name: {{ quote .caConfigMap }}
          {{- end }}
            # The pods' private key may lie beside it.
            items: [{key: {{ quote .caKey }}, path: ca.crt}]
        {{- end }}
        {{- end }}
        {{- with $values.picker.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- if $values.capture.enabled }}
        - name: capture
          {{- with $values.capture.claimName }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          # Larger than the file, since a full emptyDir gets the pod evicted.
          emptyDir: {sizeLimit: {{ add $values.capture.maxMiB 64 }}Mi}
          {{- end }}
        {{- end }}
        {{- with $values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}

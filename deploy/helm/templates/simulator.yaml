{{- if .Values.simulator.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "router.metadata" (list . "simulator" "-simulator") | nindent 2 }}
spec:
  replicas: {{ int .Values.simulator.replicas }}
  selector:
    matchLabels:
      {{- include "router.matchLabels" (list . "simulator") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "router.matchLabels" (list . "simulator") | nindent 8 }}
    spec:
      {{- include "router.podSpec" . | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: engine
          image: {{ include "router.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - engine
            - {{ printf "--host=%s" .Values.listenAddress | quote }}
            - {{ printf "--model=%s" .Values.simulator.model | quote }}
            {{- range .Values.targetPorts }}
            - --port={{ int . }}
            {{- end }}
            {{- range .Values.simulator.extraArgs }}
            - {{ include "router.text" . | quote }}
            {{- end }}
          env:
            {{- include "router.podIP" . | nindent 12 }}
          ports:
            {{- range .Values.targetPorts }}
            - containerPort: {{ int . }}
            {{- end }}
          readinessProbe:
            httpGet: {path: /health, port: {{ first .Values.targetPorts | int }}}
            periodSeconds: 2
          # SIGTERM cuts open requests, so they get time to end first.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          {{- include "router.containerSecurity" . | nindent 10 }}
{{- end }}

{{- if .Values.picker.createPool }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ include "router.pool" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "router.labels" (list . "router") | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "router.podLabels" . | nindent 6 }}
  targetPorts:
    {{- range .Values.targetPorts }}
    - number: {{ int . }}
    {{- end }}
  endpointPickerRef:
    name: {{ include "router.name" . }}
    port:
      number: 9002
    failureMode: {{ .Values.picker.failureMode }}
{{- end }}

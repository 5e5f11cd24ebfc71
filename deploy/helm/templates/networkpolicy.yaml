{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "router.metadata" (list . "router" "") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "router.matchLabels" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* A rule with no peers would admit everyone, so it is left out. */}}
    {{- with .Values.networkPolicy.clients }}
    - from:
        {{- toYaml . | nindent 8 }}
      ports:
        {{- range ternary (list 9002 9003) (list 8080) $.Values.picker.enabled }}
        - port: {{ . }}
        {{- end }}
    {{- end }}
    {{- with .Values.networkPolicy.admin }}
    - from:
        {{- toYaml . | nindent 8 }}
      ports:
        - port: 9090
    {{- end }}
{{- end }}

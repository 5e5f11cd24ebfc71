{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "router.metadata" (list . "router" "") | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- include "router.strings" . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "router.matchLabels" (list . "admin") | nindent 6 }}
  endpoints:
    - port: admin
      interval: {{ .Values.serviceMonitor.interval }}
      relabelings:
        # The operator's own "endpoint" label would turn the router's into "exported_endpoint".
        - {action: labeldrop, regex: endpoint}
        - {action: replace, targetLabel: job, replacement: {{ include "router.name" . }}}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "router.metadata" (list . "router" "") | nindent 2 }}
    {{- with .Values.alerts.labels }}
    {{- include "router.strings" . | nindent 4 }}
    {{- end }}
spec:
  {{- /* If the chart does the scraping it knows the labels, and each release alerts for itself alone. */}}
  {{- $anyRouter := `job!=""` }}
  {{- $thisRouter := printf "namespace=%q,job=%q" .Release.Namespace (include "router.name" .) }}
  {{- .Files.Get "files/alerts.yaml" | replace $anyRouter (ternary $thisRouter $anyRouter .Values.serviceMonitor.enabled) | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "router.metadata" (list . "router" "-dashboard") | nindent 2 }}
    {{- with .Values.dashboard.labels }}
    {{- include "router.strings" . | nindent 4 }}
    {{- end }}
data:
  prefix-router.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}

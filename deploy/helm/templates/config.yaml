{{- with .Values.config }}
{{- /* No checksum of this goes on the pods: the router reloads the file, and a restart would empty its ledgers. */}}
{{- $secret := include "router.configIsSecret" $ }}
apiVersion: v1
kind: {{ if $secret }}Secret{{ else }}ConfigMap{{ end }}
metadata:
  {{- include "router.metadata" (list $ "router" "-config") | nindent 2 }}
data:
  {{- if $secret }}
  config.yaml: {{ toYaml . | b64enc }}
  {{- else }}
  config.yaml: |
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- if .Values.ingress.enabled }}
{{- $ingress := .Values.ingress }}
{{- $name := include "router.name" . }}
{{- /* A whole reply may be silent for the router's waits and its --reply-timeout. With maxWait off, nothing but
the client bounds the wait for room: an hour is six times the timeout of OpenAI's and Anthropic's SDKs. */}}
{{- $seconds := addf .Values.podWait (include "router.maxWait" . | default 3600) 3600 | ceil | int64 }}
{{- /* One more than the router's limit, so that it is the router's JSON error that a client sees. */}}
{{- $size := printf "%dm" (add1 .Values.maxBodyMiB) }}
{{- /* For ingress-nginx and for F5's controller, whose defaults are 1 MiB and 60 s. */}}
{{- $annotations := dict
  "nginx.ingress.kubernetes.io/proxy-body-size" $size
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-request-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" $seconds
  "nginx.org/client-max-body-size" $size
  "nginx.org/proxy-buffering" "false"
  "nginx.org/proxy-read-timeout" (printf "%ds" $seconds)
}}
{{- if .Values.tls.secretName }}
{{- $_ := set $annotations "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS" }}
{{- $_ := set $annotations "nginx.org/ssl-services" $name }}
{{- end }}
{{- range $key, $value := $ingress.annotations }}{{ $_ := set $annotations $key $value }}{{ end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "router.metadata" (list . "router" "") | nindent 2 }}
  annotations:
    {{- include "router.strings" $annotations | nindent 4 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - secretName: {{ quote . }}
      hosts: {{ toJson $ingress.hosts }}
  {{- end }}
  rules:
    {{- range $ingress.hosts | default (list "") }}
    - http:
        paths:
          - path: {{ include "router.pathPrefix" $ | default "/" }}
            pathType: Prefix
            backend:
              service:
                name: {{ $name }}
                port: {number: {{ int $.Values.service.port }}}
      {{- with . }}
      host: {{ quote . }}
      {{- end }}
    {{- end }}
{{- end }}

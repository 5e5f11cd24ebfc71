{{/* The flags of `serve` that the values amount to, as a YAML list. */}}
{{- define "router.flags" -}}
{{- $values := .Values }}
{{- with include "router.pool" . }}
- --inference-pool={{ . }}
{{- else }}
- {{ printf "--selector=%s" (include "router.selector" .) | quote }}
{{- range $values.targetPorts }}
- --target-port={{ int . }}
{{- end }}
{{- end }}
- --namespace={{ include "router.podNamespaces" . }}
{{- if include "router.podsUseTls" . }}
- --pod-tls
{{- end }}
{{- if or $values.podTls.caSecret $values.podTls.caConfigMap }}
- --pod-ca-file=/pod-ca/ca.crt
{{- end }}
{{- with $values.podTls.serverName }}
- --pod-server-name={{ . }}
{{- end }}
- --pod-wait={{ include "router.text" $values.podWait }}
- {{ printf "--host=%s" $values.listenAddress | quote }}
- --port=8080
- --admin-port=9090
{{- if $values.tls.secretName }}
- --tls-cert-dir=/client-tls
{{- end }}
{{- /* In front of a picker it is the HTTPRoute that strips the prefix. */}}
{{- with and (not $values.picker.enabled) (include "router.pathPrefix" .) }}
- --path-prefix={{ . }}
{{- end }}
{{- range $values.allowRoutes }}
- {{ printf "--allow-route=%s" . | quote }}
{{- end }}
{{- if $values.allowTransferParams }}
- --allow-transfer-params
{{- end }}
- --ledger-tokens={{ include "router.text" $values.ledgerTokens }}
- --max-wait={{ include "router.maxWait" . | default "off" }}
{{- range $name, $flag := dict "ttft" "ttft" "ttftPer1k" "ttft-per-1k" "token" "token" }}
{{- if hasKey ($values.slo | default dict) $name }}
- --slo-{{ $flag }}={{ include "router.text" (get $values.slo $name) }}
{{- end }}
{{- end }}
{{- if or $values.config ($values.configSecret).secretName }}
- --config=/config/config.yaml
{{- end }}
{{- with $values.tenantHeader }}
- --tenant-header={{ . }}
{{- end }}
- --max-body-mib={{ int64 $values.maxBodyMiB }}
- --max-buffered-mib={{ int64 $values.maxBufferedMiB }}
- --max-connections={{ int64 $values.maxConnections }}
- --drain-delay={{ include "router.text" $values.drainDelay }}
- --shutdown-timeout={{ include "router.text" $values.shutdownTimeout }}
{{- if include "router.sharesLedgers" . }}
- --pool-name={{ .Release.Namespace }}/{{ include "router.name" . }}
{{- end }}
{{- if $values.picker.enabled }}
- --ext-proc-port=9002
- --ext-proc-health-port=9003
{{- if $values.picker.tlsSecret }}
- --ext-proc-cert-dir=/tls
{{- else if not $values.picker.tls }}
- --ext-proc-plaintext
{{- end }}
{{- end }}
{{- if $values.capture.enabled }}
- --capture=/capture/$(POD_NAME).jsonl
- --capture-max-mib={{ int64 $values.capture.maxMiB }}
{{- end }}
{{- end }}

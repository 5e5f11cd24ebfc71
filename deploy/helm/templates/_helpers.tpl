{{/* Short enough for the longest suffix to fit in a Service's name. */}}
{{- define "router.name" -}}
{{- $usual := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- .Values.fullnameOverride | default $usual | replace "." "-" | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "router.matchLabels" -}}
app.kubernetes.io/name: {{ (first .).Chart.Name }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "router.labels" -}}
{{ include "router.matchLabels" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* Takes (list $ COMPONENT SUFFIX). It ends with the labels, so more can follow. */}}
{{- define "router.metadata" -}}
name: {{ include "router.name" (first .) }}{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "router.labels" (initial .) | nindent 2 }}
{{- end }}

{{/* A scalar as text. Helm reads a file's numbers as floats, and would print 1000000 as 1e+06. */}}
{{- define "router.text" -}}
{{- if kindIs "float64" . }}{{ toJson . }}{{ else }}{{ . }}{{ end -}}
{{- end }}

{{/* A map whose values must be strings, however they were typed. */}}
{{- define "router.strings" -}}
{{- $strings := dict -}}
{{- range $name, $value := . }}{{ $_ := set $strings $name (include "router.text" $value) }}{{ end -}}
{{- toYaml $strings -}}
{{- end }}

{{/* Takes (list $ IMAGE). global.imageRegistry takes the place of the image's own registry, if it names one. */}}
{{- define "router.fromRegistry" -}}
{{- $image := last . -}}
{{- with dig "imageRegistry" "" ((first .).Values.global | default dict) | default "" | trimSuffix "/" -}}
{{- if not (hasPrefix (printf "%s/" .) $image) -}}
{{- $image = printf "%s/%s" . (regexReplaceAll "^([^/]*[.:][^/]*|localhost)/" $image "") -}}
{{- end -}}
{{- end -}}
{{- $image -}}
{{- end }}

{{- define "router.image" -}}
{{- with .Values.image -}}
{{ include "router.fromRegistry" (list $ .repository) }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ include "router.text" (.tag | default $.Chart.AppVersion) }}{{ end }}
{{- end -}}
{{- end }}

{{- define "router.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (include "router.name" .) -}}
{{- end }}

{{/* With commas between. */}}
{{- define "router.podNamespaces" -}}
{{- .Values.podNamespace | default .Release.Namespace | toStrings | uniq | join "," -}}
{{- end }}

{{/* The labels of the pods to route to, as YAML. */}}
{{- define "router.podLabels" -}}
{{- if .Values.simulator.enabled -}}
{{- include "router.matchLabels" (list . "simulator") -}}
{{- else -}}
{{- $selector := .Values.selector | default dict -}}
{{- include "router.strings" (merge (omit $selector "matchLabels" "matchExpressions") ($selector.matchLabels | default dict)) -}}
{{- end -}}
{{- end }}

{{/* As kubectl's --selector takes it. */}}
{{- define "router.selector" -}}
{{- $terms := list -}}
{{- range $name, $value := include "router.podLabels" . | fromYaml -}}
{{- $terms = append $terms (printf "%s=%s" $name $value) -}}
{{- end -}}
{{- range (.Values.selector | default dict).matchExpressions -}}
{{- $values := list -}}
{{- range .values }}{{ $values = append $values (include "router.text" .) }}{{ end -}}
{{- if $values -}}
{{- $terms = append $terms (printf "%s %s (%s)" .key (lower .operator) (join "," $values)) -}}
{{- else -}}
{{- $terms = append $terms (print (ternary "" "!" (eq .operator "Exists")) .key) -}}
{{- end -}}
{{- end -}}
{{- join "," $terms -}}
{{- end }}

{{/* The InferencePool to follow, or nothing. */}}
{{- define "router.pool" -}}
{{- .Values.inferencePool | default (ternary (include "router.name" .) "" .Values.picker.createPool) -}}
{{- end }}

{{/* Not empty if the pods are dialled with https. */}}
{{- define "router.podsUseTls" -}}
{{- with .Values.podTls }}{{ if or .enabled .caSecret .caConfigMap .serverName }}yes{{ end }}{{ end -}}
{{- end }}

{{- define "router.scheme" -}}
{{- if .Values.tls.secretName }}https{{ else }}http{{ end -}}
{{- end }}

{{- define "router.pathPrefix" -}}
{{- .Values.pathPrefix | trimSuffix "/" -}}
{{- end }}

{{/* In seconds, or nothing if it is off. */}}
{{- define "router.maxWait" -}}
{{- if not (has (kindOf .Values.maxWait) (list "string" "bool" "invalid")) }}{{ include "router.text" .Values.maxWait }}{{ end -}}
{{- end }}

{{/* Not empty if `config` holds a salt. Keys are there only as digests. */}}
{{- define "router.configIsSecret" -}}
{{- range (.Values.config).tenants }}{{ if .cache_salt }}yes{{ end }}{{ end -}}
{{- end }}

{{/* Not empty if the chart runs its own Valkey. */}}
{{- define "router.bundlesRedis" -}}
{{- with .Values.redis -}}
{{- $wanted := toString .bundled.enabled -}}
{{- if and (not .url) (not .secretName) (or (eq $wanted "true") (and (eq $wanted "auto") (gt (int $.Values.replicas) 1))) }}yes{{ end -}}
{{- end -}}
{{- end }}

{{- define "router.sharesLedgers" -}}
{{- if or .Values.redis.url .Values.redis.secretName (include "router.bundlesRedis" .) }}yes{{ end -}}
{{- end }}

{{/* In base64. It is kept across upgrades, and remembered so that every template gets the same one. */}}
{{- define "router.generatedPassword" -}}
{{- if and (include "router.bundlesRedis" .) (not .Values.redis.bundled.passwordSecret) -}}
{{- if not .Values.redis.bundled.generated -}}
{{- $existing := lookup "v1" "Secret" .Release.Namespace (printf "%s-redis" (include "router.name" .)) -}}
{{- $_ := set .Values.redis.bundled "generated" (dig "data" "password" (randAlphaNum 32 | b64enc) $existing) -}}
{{- end -}}
{{- .Values.redis.bundled.generated -}}
{{- end -}}
{{- end }}

{{- define "router.redisPassword" -}}
- name: REDIS_PASSWORD
  valueFrom:
    secretKeyRef:
      name: {{ .Values.redis.bundled.passwordSecret | default (printf "%s-redis" (include "router.name" .)) | quote }}
      key: password
{{- end }}

{{/*
256 MiB for the process (384 with a capture), what is buffered and a quarter more for the allocator, seven times
the body being parsed, 24 KiB a connection, and 10 bytes for each token of ledger: 1 KiB an entry for every
192 tokens, and 8 bytes a hash. A ledger has at least 1,024 entries.
*/}}
{{- define "router.memoryMiB" -}}
{{- with .Values -}}
{{- $tokens := ternary .sizing.cacheTokens .ledgerTokens (eq (toString .ledgerTokens) "auto") | int64 | max 163840 -}}
{{- add (ternary 384 256 .capture.enabled) (div (mul .maxBufferedMiB 5) 4) (mul 7 .maxBodyMiB) (div (mul .maxConnections 24) 1024) (div (mul .sizing.engines $tokens 10) 1048576) 1 -}}
{{- end -}}
{{- end }}

{{- define "router.resources" -}}
{{- $resources := deepCopy (.Values.resources | default dict) -}}
{{- if not (or (dig "requests" "memory" "" $resources) (dig "limits" "memory" "" $resources)) -}}
{{- $memory := printf "%sMi" (include "router.memoryMiB" .) -}}
{{- $resources = merge $resources (dict "requests" (dict "memory" $memory) "limits" (dict "memory" $memory)) -}}
{{- end -}}
{{- toYaml $resources -}}
{{- end }}

{{/* What all the chart's pods have in common. */}}
{{- define "router.podSpec" -}}
# Kubernetes would otherwise set variables such as PREFIX_ROUTER_PORT=tcp://..., which the router reads as settings.
enableServiceLinks: false
securityContext:
  {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.nodeSelector }}
nodeSelector:
  {{- include "router.strings" . | nindent 2 }}
{{- end }}
{{- $secrets := list }}
{{- range concat (.Values.imagePullSecrets | default list) ((.Values.global | default dict).imagePullSecrets | default list) }}
{{- $secrets = append $secrets (ternary (dict "name" .) . (kindIs "string" .)) }}
{{- end }}
{{- with $secrets }}
imagePullSecrets:
  {{- toYaml (uniq .) | nindent 2 }}
{{- end }}
{{- range $field := list "priorityClassName" "tolerations" }}
{{- with get $.Values $field }}
{{ dict $field . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "router.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/* Takes (list $ CONTAINERS), the user's own. One with no securityContext gets the router's. */}}
{{- define "router.extraContainers" -}}
{{- $containers := deepCopy (last .) -}}
{{- range $containers -}}
{{- /* Istio's injector fills in the image "auto". */ -}}
{{- if ne .image "auto" -}}
{{- $_ := set . "image" (include "router.fromRegistry" (list (first $) .image)) -}}
{{- if not (hasKey . "securityContext") }}{{ $_ := merge . (include "router.containerSecurity" . | fromYaml) }}{{ end -}}
{{- end -}}
{{- end -}}
{{- toYaml $containers -}}
{{- end }}

{{- define "router.podIP" -}}
- name: POD_IP
  valueFrom:
    fieldRef:
      fieldPath: status.podIP
{{- end }}

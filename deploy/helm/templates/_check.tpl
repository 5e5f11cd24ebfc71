{{/* Mistakes that a schema cannot put clearly, and values that would have no effect. */}}
{{- define "router.check" -}}
{{- include "router.checkPods" . -}}
{{- include "router.checkFront" . -}}
{{- include "router.checkConfig" . -}}
{{- include "router.checkOverrides" . -}}
{{- with .Values -}}
{{- if and .redis.url .redis.secretName -}}
{{- fail "set redis.url or redis.secretName, not both" -}}
{{- else if gt (int64 .maxBodyMiB) (int64 .maxBufferedMiB) -}}
{{- fail "maxBodyMiB cannot be more than maxBufferedMiB" -}}
{{- else if not (or .serviceAccount.create .serviceAccount.name) -}}
{{- fail "serviceAccount.create=false needs serviceAccount.name" -}}
{{- else if and .serviceAccount.annotations (not .serviceAccount.create) -}}
{{- fail "serviceAccount.annotations needs serviceAccount.create=true" -}}
{{- else if eq (toString .enabled) "false" -}}
{{- fail "enabled=false works only as the condition of a parent chart's dependency" -}}
{{- end -}}
{{- end -}}
{{- end }}

{{- define "router.checkPods" -}}
{{- $namespaces := include "router.podNamespaces" . -}}
{{- with .Values -}}
{{- $selector := .selector | default dict -}}
{{- $labels := omit $selector "matchLabels" "matchExpressions" -}}
{{- $selects := or $labels $selector.matchLabels $selector.matchExpressions -}}
{{- $followsPool := and .inferencePool (not .picker.createPool) -}}
{{- if and .picker.createPool (not (or $selects .simulator.enabled)) -}}
{{- fail "picker.createPool needs the pods' labels, as in --set selector.app=vllm" -}}
{{- else if ne (list $selects .simulator.enabled $followsPool | compact | len) 1 -}}
{{- fail "say where the pods are, with exactly one of selector (--set selector.app=vllm), inferencePool and simulator.enabled" -}}
{{- else if and $labels $selector.matchLabels -}}
{{- fail "put the pods' labels in selector or in selector.matchLabels, not both" -}}
{{- else if and .picker.createPool $selector.matchExpressions -}}
{{- fail "picker.createPool cannot take selector.matchExpressions: an InferencePool selects by exact labels only" -}}
{{- else if and (or .picker.createPool .simulator.enabled) (ne $namespaces $.Release.Namespace) -}}
{{- fail "podNamespace cannot be used with picker.createPool or simulator.enabled, which work in the release's namespace" -}}
{{- else if and .picker.enabled $followsPool (contains "," $namespaces) -}}
{{- fail "a picker serves one InferencePool, whose pods are all in its namespace: give one podNamespace" -}}
{{- else if and $followsPool (ne (toJson .targetPorts) "[8000]") -}}
{{- fail "targetPorts goes with selector: an InferencePool names its own ports" -}}
{{- else if and .podTls.caSecret .podTls.caConfigMap -}}
{{- fail "set podTls.caSecret or podTls.caConfigMap, not both" -}}
{{- else if and .simulator.enabled (include "router.podsUseTls" $) -}}
{{- fail "podTls cannot be used with simulator.enabled: simulated pods have no TLS" -}}
{{- end -}}
{{- end -}}
{{- end }}

{{- define "router.checkFront" -}}
{{- with .Values -}}
{{- if and .httpRoute.enabled (not .httpRoute.parentRefs) -}}
{{- fail "httpRoute.enabled needs a gateway, as in --set httpRoute.parentRefs[0].name=gateway" -}}
{{- else if and .picker.tlsSecret (not .picker.tls) -}}
{{- fail "picker.tlsSecret is set, but picker.tls is false" -}}
{{- else if and .picker.destinationRule.enabled (not .picker.tls) -}}
{{- fail "picker.destinationRule makes Istio use TLS, but picker.tls is false" -}}
{{- else if not .picker.enabled -}}
{{- if or .picker.createPool .picker.tlsSecret .picker.destinationRule.enabled -}}
{{- fail "picker.createPool, picker.tlsSecret and picker.destinationRule need picker.enabled=true" -}}
{{- end -}}
{{- else if or .ingress.enabled .tls.secretName (ne (int .service.port) 8080) -}}
{{- fail "ingress, tls.secretName and service.port are for the proxy, and with picker.enabled the Service offers only ext_proc" -}}
{{- else if and (ne .picker.failureMode "FailClose") (not .picker.createPool) -}}
{{- fail "picker.failureMode needs picker.createPool; otherwise set it in your own InferencePool" -}}
{{- else if and (include "router.pathPrefix" $) (not .httpRoute.enabled) -}}
{{- fail "with picker.enabled, pathPrefix needs httpRoute.enabled, since it is the gateway that strips it" -}}
{{- else if and .httpRoute.enabled (or (not (include "router.pool" $)) (ne (include "router.podNamespaces" $) $.Release.Namespace)) -}}
{{- fail "with picker.enabled, httpRoute needs inferencePool or picker.createPool, in the release's namespace" -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* A running router would keep its last good file, so a mistake would show only when one failed to start. */}}
{{- define "router.checkConfig" -}}
{{- $config := .Values.config | default dict -}}
{{- $classes := merge (dict) ($config.classes | default dict) (dict "default" dict) -}}
{{- $tenants := $config.tenants | default dict -}}
{{- if and $config (.Values.configSecret).secretName -}}
{{- fail "set config or configSecret.secretName, not both" -}}
{{- else if gt (len $classes) 64 -}}
{{- fail "config.classes is past the limit of 64 classes, default included" -}}
{{- else if hasKey $tenants "others" -}}
{{- fail "config.tenants.others has the name that stands for clients who are no tenant: use config.others" -}}
{{- end -}}
{{- range $name, $class := $classes -}}
{{- if and $class.background (hasKey $class "objective") -}}
{{- fail (printf "config.classes.%s.objective cannot go with background, which has no objective" $name) -}}
{{- end -}}
{{- end -}}
{{- $accounts := dict "others" ($config.others | default dict) -}}
{{- $keyed := false -}}
{{- range $name, $tenant := $tenants -}}
{{- $_ := set $accounts (print "tenants." $name) $tenant -}}
{{- $keyed = or $keyed (hasKey $tenant "keys") -}}
{{- end -}}
{{- $holders := dict -}}
{{- range $path, $account := $accounts -}}
{{- range concat (toStrings $account.class) (toStrings $account.may_ask_for) -}}
{{- if not (hasKey $classes .) }}{{ fail (printf "config.%s names %q, which is not in config.classes" $path .) }}{{ end -}}
{{- end -}}
{{- /* Not in the schema, whose errors quote the value: it may be a secret. */ -}}
{{- range toStrings $account.keys -}}
{{- if not (regexMatch "^(?i)sha256:[0-9a-f]{64}$" .) -}}
{{- fail (printf "config.%s.keys takes digests, as sha256: and 64 hex digits; `prefix-router key` makes one" $path) -}}
{{- else if ne (dig (lower .) $path $holders) $path -}}
{{- fail (printf "config.%s has a key that %s has too" $path (get $holders (lower .))) -}}
{{- end -}}
{{- $_ := set $holders (lower .) $path -}}
{{- end -}}
{{- if not (regexMatch "^[\\w.:+=-]{1,96}$" (dig "cache_salt" "none" $account)) -}}
{{- fail (printf "config.%s.cache_salt must be 1 to 96 letters, digits and _.:+=-" $path) -}}
{{- else if and (dig "require_keys" $keyed $config) (ne $path "others") (not (hasKey $account "keys")) -}}
{{- fail (printf "config.%s has no keys, so it would be refused: give it keys, or set config.require_keys=false" $path) -}}
{{- end -}}
{{- end -}}
{{- end }}

{{- define "router.checkOverrides" -}}
{{- range include "router.flags" . | fromYamlArray -}}
{{- $flag := splitList "=" . | first -}}
{{- $variable := trimPrefix "--" $flag | replace "-" "_" | upper | print "PREFIX_ROUTER_" -}}
{{- range $.Values.extraEnv -}}
{{- if eq .name $variable -}}
{{- fail (printf "%s in extraEnv would lose to the chart's %s: set the chart's value for it" $variable $flag) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- range $name, $value := include "router.labels" (list . "router") | fromYaml -}}
{{- if ne (dig $name $value ($.Values.podLabels | default dict) | toString) $value -}}
{{- fail (printf "podLabels cannot change %s, which the chart sets" $name) -}}
{{- end -}}
{{- end -}}
{{- end }}

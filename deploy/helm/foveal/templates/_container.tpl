{{/* The variables that the chart sets for a role. A map is a `valueFrom`. */}}
{{- define "foveal.variables" -}}
{{- $root := first . }}{{ $role := last . }}{{ $values := $root.Values }}{{ $own := get $values $role }}
{{- $name := include "foveal.name" $root }}{{ $ports := include "foveal.ports" $root | fromYaml }}
{{- $port := get $ports $role -}}
HOME: /tmp {{/* For Triton's cache, since the image is read-only. */}}
FOVEAL_HOST: 0.0.0.0
FOVEAL_CACHE_DIR: /tmp/foveal {{/* Its files are mapped, so not on a volume that several nodes write. */}}
FOVEAL_HEALTH_PORT: {{ $port.health }}
FOVEAL_SHUTDOWN_TIMEOUT: {{ $values.shutdownTimeout }}
{{- with $values.secrets.hfToken }}
HF_TOKEN: { secretKeyRef: { name: {{ quote . }}, key: token } }
{{- end }}
{{- if $values.secrets.peerTls }}
FOVEAL_PEER_TLS: /tls/peer
{{- end }}

{{- if eq $role "gateway" }}
GLIBC_TUNABLES: glibc.malloc.hugetlb=1 {{/* Huge pages shorten the copies of a large body. */}}
FOVEAL_PORT: {{ $port.http }}
FOVEAL_GRPC_PORT: {{ $port.grpc }}
FOVEAL_SHUTDOWN_DELAY: {{ $own.shutdownDelay }}
FOVEAL_RENDERER: {{ $name }}-renderer:{{ $ports.renderer.grpc }}
FOVEAL_LLM: {{ $name }}-llm:{{ $ports.llm.grpc }}
{{- with $values.secrets.apiKey }}
FOVEAL_API_KEY: { secretKeyRef: { name: {{ quote . }}, key: api-key } }
{{- end }}
{{- if $values.secrets.gatewayTls }}
FOVEAL_SSL_CERTFILE: /tls/gateway/tls.crt
FOVEAL_SSL_KEYFILE: /tls/gateway/tls.key
{{- end }}
{{- else }}
FOVEAL_PORT: {{ $port.grpc }}
FOVEAL_METRICS_PORT: {{ $port.metrics }}
{{- end }}

{{- if has $role (list "gateway" "llm") }}
FOVEAL_ENCODER: {{ $name }}-encoder:{{ $ports.encoder.grpc }}
{{- end }}

{{- if has $role (list "encoder" "llm") }}
FOVEAL_DEVICE: {{ or $own.gpu $values.sharedGpu.enabled | ternary "cuda" "cpu" }}
{{- if dig "requests" "cpu" "" (default dict $own.resources) }}{{/* Or torch would count all of the node's cores. */}}
OMP_NUM_THREADS: { resourceFieldRef: { resource: requests.cpu } }
{{- end }}
{{- if $values.sharedGpu.enabled }}
FOVEAL_SHARE_DEVICE: '{"encoder": 1, "llm": 1}'
{{- else if $own.gpu }}
FOVEAL_SHARE_DEVICE: '{"{{ $role }}": 1}'
{{- end }}
{{- end }}

{{- if eq $role "encoder" }}
{{- if include "foveal.hasRedis" $root }}
FOVEAL_REDIS: redis://{{ $name }}-redis:6379
{{- else if $values.secrets.redisUrl }}
FOVEAL_REDIS: { secretKeyRef: { name: {{ quote $values.secrets.redisUrl }}, key: url } }
{{- end }}
{{- end }}
{{- end }}

{{- define "foveal.container" -}}
{{- $root := first . }}{{ $role := last . }}{{ $values := $root.Values }}{{ $own := get $values $role }}
{{- $ports := get (include "foveal.ports" $root | fromYaml) $role }}

{{- $variables := dict }}
{{- range list (include "foveal.variables" . | fromYaml) $values.env $own.env }}
{{- range $name, $value := . }}{{ $_ := set $variables $name $value }}{{ end }}
{{- end }}

{{- $resources := deepCopy (default dict $own.resources) }}
{{- if and $values.sharedGpu.enabled (has $role (list "encoder" "llm")) }}
{{- $_ := set $resources "claims" (list (dict "name" "gpu")) }}
{{- else if $own.gpu }}
{{- $_ := merge $resources (dict "limits" (dict $values.gpuResource 1)) }}
{{- end -}}

name: {{ $role }}
image: {{ quote $values.image }}
args: {{ concat (list $role $values.model) (default list $own.args) | toJson }}
env:
  {{- range $name, $value := $variables }}
  - name: {{ $name }}
    {{- if kindIs "map" $value }}
    valueFrom: {{ toJson $value }}
    {{- else }}{{/* Helm would print a large number as 1.2e+08. */}}
    value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
    {{- end }}
  {{- end }}
ports:
  {{- range $ports }}
  - containerPort: {{ . }}
  {{- end }}
resources: {{ toJson $resources }}
{{- /* No port is open while the model loads. Readiness depends on the role's peers, and liveness never does. */}}
startupProbe:
  grpc: { port: {{ $ports.health }}, service: liveness }
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: {{ div $values.startupSeconds 5 }}
livenessProbe:
  grpc: { port: {{ $ports.health }}, service: liveness }
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  grpc: { port: {{ $ports.health }} }
  periodSeconds: 5
  timeoutSeconds: 5
{{ include "foveal.confinedContainer" . }}
volumeMounts:
  - { name: models, mountPath: /models }
  - { name: tmp, mountPath: /tmp }
  {{- if and (eq $role "llm") $own.gpu }}
  - { name: shm, mountPath: /dev/shm }
  {{- end }}
  {{- if $values.secrets.peerTls }}
  - { name: peer-tls, mountPath: /tls/peer, readOnly: true }
  {{- end }}
  {{- if and $values.secrets.gatewayTls (eq $role "gateway") }}
  - { name: gateway-tls, mountPath: /tls/gateway, readOnly: true }
  {{- end }}
{{- end }}

{{- define "foveal.confinedContainer" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}

{{- define "foveal.confinedPod" -}}
automountServiceAccountToken: false
enableServiceLinks: false {{/* A Service called foveal would set FOVEAL_PORT to a URL. */}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
{{- end }}

{{- if and (eq .Values.api "dra") .Values.deviceClasses.create }}
{{- $api := "v1" }}
{{- range list "v1beta1" "v1beta2" "v1" }}
  {{- if $.Capabilities.APIVersions.Has (print "resource.k8s.io/" .) }}
    {{- $api = . }}
  {{- end }}
{{- end }}
{{- $api = .Values.resourceApiVersion | default $api | trimPrefix "resource.k8s.io/" }}

{{- $attributes := "device.attributes['gpu.nvidia.com']" }}
{{- $classes := dict
  "gpu.nvidia.com" (print $attributes ".type == 'gpu'")
  "mig.nvidia.com" (print $attributes ".type == 'mig'")
  "vfio.gpu.nvidia.com" (print $attributes ".type == 'vfio'")
}}
{{- if include "gpu-dra.onDemand" (concat (list . .Values.nodeConfig) .Values.nodeGroups) }}
  {{- $_ := set $classes "vfio-on-demand.gpu.nvidia.com" (print "'passthroughCapable' in " $attributes) }}
{{- end }}

{{- range $name, $expression := $classes }}
---
apiVersion: resource.k8s.io/{{ $api }}
kind: DeviceClass
metadata:
  name: {{ $name }}
  labels: {{- include "gpu-dra.labels" (list $ "device-class") | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: "device.driver == 'gpu.nvidia.com' && {{ $expression }}"
  {{- if and (eq $name "gpu.nvidia.com") (eq $api "v1") }}
  extendedResourceName: nvidia.com/gpu
  {{- end }}
  {{- if hasPrefix "vfio" $name }}
  config:
    - opaque:
        driver: gpu.nvidia.com
        parameters:
          apiVersion: resource.nvidia.com/v1beta1
          kind: VfioDeviceConfig
          iommu:
            enableAPIDevice: true
  {{- end }}
{{- end }}
{{- end }}

{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: drover
  namespace: kube-system
  labels: {{ toJson .Values.podMonitor.labels }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: drover
  podMetricsEndpoints:
    - port: metrics
      # A pool's metrics have its namespace as a label, which Prometheus would otherwise replace by the pod's.
      honorLabels: true
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: drover
  namespace: kube-system
  labels: {{ toJson .Values.alerts.labels }}
spec:
  {{- $docs := trimSuffix "/" .Values.alerts.docsURL | printf "runbook_url: %s/" }}
  {{- .Files.Get "files/alerts.yaml" | replace "runbook_url: docs/" $docs | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: drover-dashboard
  namespace: {{ toJson .Values.dashboard.namespace }}
  labels: {{ toJson .Values.dashboard.labels }}
data:
  drover.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}

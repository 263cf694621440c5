{{- with .Values.autoscaling }}
{{- if .enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "batching.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "batching.name" $ }}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric:
          name: flyte_batching_queue_depth
        target:
          type: AverageValue
          averageValue: {{ int .targetQueueDepth | quote }}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: {{ int .scaleDownAfterSeconds }}
{{- end }}
{{- end }}

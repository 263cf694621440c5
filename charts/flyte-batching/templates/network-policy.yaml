{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "batching.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "batching.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.from }}
      ports:
        - port: {{ int .Values.server.port }}
{{- end }}

apiVersion: v1
kind: Service
metadata:
  {{- include "batching.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "batching.selector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ int .Values.service.port }}
      targetPort: http

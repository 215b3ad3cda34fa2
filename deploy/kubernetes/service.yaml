apiVersion: v1
kind: Service
metadata:
  name: draftline
spec:
  selector: { app: draftline }
  ports:
    - { name: http, port: 8000, targetPort: http }
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
    - { name: openai, port: 8003, targetPort: openai }

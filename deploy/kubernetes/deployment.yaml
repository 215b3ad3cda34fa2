apiVersion: apps/v1
kind: Deployment
metadata:
  name: draftline
spec:
  # The autoscaler owns the number of replicas.
  selector:
    matchLabels: { app: draftline }
  template:
    metadata:
      labels: { app: draftline }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60 # The pause below, server.drain_seconds, and time to exit.
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: draftline
          image: draftline:0.1.0
          args: [--config, /etc/draftline/draftline.toml, --target-device, cuda]
          envFrom:
            - secretRef: { name: draftline, optional: true } # DRAFTLINE_API_KEY, HF_TOKEN
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
            - { name: metrics, containerPort: 8002 }
            - { name: openai, containerPort: 8003 }
            - { name: health, containerPort: 8004 }
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { nvidia.com/gpu: "1" }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          startupProbe:
            httpGet: { path: /ready, port: health }
            periodSeconds: 10
            timeoutSeconds: 6
            failureThreshold: 120
          readinessProbe:
            httpGet: { path: /ready, port: health }
            periodSeconds: 5
            timeoutSeconds: 6
            failureThreshold: 2
          livenessProbe:
            httpGet: { path: /live, port: health }
            periodSeconds: 20
            timeoutSeconds: 6
          lifecycle:
            # A draining server refuses new requests, so it first waits to be taken out of the Service.
            preStop:
              exec: { command: [sleep, "10"] }
          volumeMounts:
            - { name: settings, mountPath: /etc/draftline, readOnly: true }
            - { name: cache, mountPath: /cache }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: settings
          configMap: { name: draftline }
        - name: cache
          emptyDir: {}
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 4Gi }

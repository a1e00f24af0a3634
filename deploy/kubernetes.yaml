# Needs the image of deploy/Dockerfile, a volume claim that holds a float16 export, and a secret with
# TI_LOADER_API_KEY and read-only AWS credentials. Without a GPU, remove `args` and the GPU limit.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ti-loader
spec:
  replicas: 2
  selector:
    matchLabels: { app: ti-loader }
  template:
    metadata:
      labels: { app: ti-loader }
    spec:
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 1000 }
      containers:
        - name: server
          image: ti-loader
          args: ["--gpus", "1"]
          env:
            - { name: TI_LOADER_REGISTRY, value: "s3://my-bucket/embeddings" }
            - { name: XDG_CACHE_HOME, value: /cache }
          envFrom:
            - secretRef: { name: ti-loader }
          ports:
            - containerPort: 8000
          resources:
            requests: { cpu: "2", memory: 6Gi }
            limits: { nvidia.com/gpu: 1 }
          startupProbe:
            httpGet: { path: /health, port: 8000 }
            failureThreshold: 30
          readinessProbe:
            httpGet: { path: /health, port: 8000 }
          livenessProbe:
            httpGet: { path: /health, port: 8000 }
            timeoutSeconds: 5
          volumeMounts:
            - { name: export, mountPath: /export, readOnly: true }
            - { name: cache, mountPath: /cache }
      volumes:
        - name: export
          persistentVolumeClaim: { claimName: ti-loader-export, readOnly: true }
        - name: cache
          emptyDir: { sizeLimit: 2Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: ti-loader
spec:
  selector: { app: ti-loader }
  ports:
    - port: 8000

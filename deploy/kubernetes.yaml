# Needs the default image of deploy/Dockerfile, a volume claim that holds a float32 or int8 export, and a secret with
# TI_LOADER_API_KEY and read-only AWS credentials. For a GPU, use a float16 export and the three lines marked below.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ti-loader
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app: ti-loader }
  template:
    metadata:
      labels: { app: ti-loader }
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90 # The pause below, and then time to answer what is in the queue.
      securityContext: { runAsNonRoot: true, fsGroup: 1000 }
      containers:
        - name: server
          image: ti-loader # GPU: ti-loader-gpu
          args: [] # GPU: ["--gpus", "1"]
          env:
            - { name: TI_LOADER_REGISTRY, value: "s3://my-bucket/embeddings" }
            - { name: XDG_CACHE_HOME, value: /cache }
            - name: OMP_NUM_THREADS # Otherwise the encoder starts a thread for each core of the node.
              valueFrom:
                resourceFieldRef: { resource: requests.cpu }
          envFrom:
            - secretRef: { name: ti-loader }
          ports:
            - containerPort: 8000
          resources:
            requests: { cpu: "2", memory: 6Gi }
            limits: {} # GPU: { nvidia.com/gpu: 1 }
          lifecycle:
            preStop: # New connections keep coming until every node has learned that this pod is going.
              exec: { command: ["sleep", "10"] }
          startupProbe:
            httpGet: { path: /health, port: 8000 }
            periodSeconds: 2
            failureThreshold: 150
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
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ti-loader
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: ti-loader }

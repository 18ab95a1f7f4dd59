# Serves on two pods of eight GPUs. First: kubectl create secret generic moe-runtime --from-literal=api-key=KEY
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: moe-serve
spec:
  entrypoint: >-
    moe-runtime serve --address auto --host 0.0.0.0 --port 8000
    --model Qwen/Qwen3-30B-A3B --ranks 16 --min-ranks 8 --grace 20
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # KubeRay makes the token. Ray does not start without one
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # the head holds the accepted requests, and no rank
        object-store-memory: "1000000000"  # Ray carries only control messages
      template:
        metadata:
          labels:
            app: moe-serve
        spec:
          terminationGracePeriodSeconds: 60
          containers:
            - name: head
              image: moe-runtime
              env:
                - name: MOE_RUNTIME_API_KEY
                  valueFrom:
                    secretKeyRef: {name: moe-runtime, key: api-key}
                - name: RAY_JOB_STOP_WAIT_TIME_S  # from SIGTERM to SIGKILL. Ray's 3 s would cut --grace short
                  value: "30"
              # These ask Ray, not the server: KubeRay submits the job only once the pods are ready.
              readinessProbe: &ready
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
              livenessProbe: &alive
                httpGet: {path: /api/healthz, port: 52365}
                initialDelaySeconds: 60
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              lifecycle:
                preStop:  # Kubernetes signals only Ray, which would kill the server with its requests
                  exec:
                    command:
                      - python
                      - -c
                      - |
                        import psutil
                        ours = [c for c in psutil.net_connections() if c.status == "LISTEN" and c.laddr.port == 8000]
                        for server in {psutil.Process(c.pid) for c in ours if c.pid}:
                            server.terminate()
                            server.wait(40)
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          object-store-memory: "1000000000"
        template:
          spec:
            terminationGracePeriodSeconds: 60
            volumes:
              - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
            containers:
              - name: worker
                image: moe-runtime
                # RDMA pins memory. Kubernetes gives an added capability only to root.
                securityContext: {runAsUser: 0, capabilities: {add: [IPC_LOCK]}}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
                readinessProbe: *ready
                livenessProbe: *alive
                lifecycle:
                  preStop:  # the ranks have to outlast the server's --grace
                    exec: {command: [sleep, "25"]}
                resources:  # a whole node in one pod, so that its ranks can share memory
                  limits:
                    cpu: "32"
                    memory: 256Gi
                    nvidia.com/gpu: "8"
                    rdma/rdma_shared_device_a: "1"  # your RDMA device plugin's name for the cards
---
apiVersion: v1
kind: Service
metadata:
  name: moe-serve-api
spec:
  selector:
    app: moe-serve
  ports:
    - {name: http, port: 8000, targetPort: 8000}

# Serves on two pods of eight GPUs. First: kubectl create secret generic moe-runtime --from-literal=api-key=KEY
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: moe-serve
spec:
  entrypoint: >-
    moe-runtime serve --address auto --host 0.0.0.0 --port 8000
    --model Qwen/Qwen3-30B-A3B --ranks 16 --min-ranks 8
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # the head holds the accepted requests, and no rank
      template:
        metadata:
          labels:
            app: moe-serve
        spec:
          containers:
            - name: head
              image: moe-runtime
              env:
                - name: MOE_RUNTIME_API_KEY
                  valueFrom:
                    secretKeyRef: {name: moe-runtime, key: api-key}
                - name: RAY_JOB_STOP_WAIT_TIME_S  # from SIGTERM to SIGKILL. Ray's 3 s would cut --grace short
                  value: "30"
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: moe-runtime
                resources:  # a whole node in one pod, so that its ranks can share memory
                  limits: {cpu: "32", memory: 256Gi, nvidia.com/gpu: "8"}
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

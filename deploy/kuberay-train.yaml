# Trains on two pods of eight GPUs. The claim `moe-runs` has to be ReadWriteMany, and to hold data.jsonl.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: moe-train
spec:
  # A job that KubeRay starts again goes on from the last checkpoint, so a pod that ends needs no time to finish.
  entrypoint: >-
    sh -c 'moe-runtime train --address auto --ranks 16 --batch-size 64 --steps 1000
    --data /runs/data.jsonl --output /runs/first $(test -f /runs/first/run.json && echo --resume)'
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # KubeRay makes the token. Ray does not start without one
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        object-store-memory: "1000000000"  # Ray carries only control messages
      template:
        spec:
          volumes: &volumes
            - {name: runs, persistentVolumeClaim: {claimName: moe-runs}}
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
          containers:
            - name: head
              image: moe-runtime
              securityContext: {runAsUser: 0}  # as the ranks, whose checkpoints it removes
              env: &env
                - {name: HF_HOME, value: /runs/hub}  # every rank reads the model from the same path
              volumeMounts: &mounts
                - {name: runs, mountPath: /runs}
                - {name: shm, mountPath: /dev/shm}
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
              resources:
                limits: {cpu: "4", memory: 32Gi}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          object-store-memory: "1000000000"
        template:
          spec:
            volumes: *volumes
            containers:
              - name: worker
                image: moe-runtime
                # RDMA pins memory. Kubernetes gives an added capability only to root.
                securityContext: {runAsUser: 0, capabilities: {add: [IPC_LOCK]}}
                env: *env
                volumeMounts: *mounts
                readinessProbe: *ready
                livenessProbe: *alive
                resources:
                  limits:
                    cpu: "32"
                    memory: 256Gi
                    nvidia.com/gpu: "8"
                    rdma/rdma_shared_device_a: "1"  # your RDMA device plugin's name for the cards

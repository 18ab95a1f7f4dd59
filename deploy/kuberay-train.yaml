# Trains on two pods of eight GPUs. The claim `moe-runs` has to be ReadWriteMany, and to hold data.jsonl.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: moe-train
spec:
  # A job that KubeRay starts again goes on with the run that it finds.
  entrypoint: >-
    sh -c 'moe-runtime train --address auto --ranks 16 --batch-size 64 --steps 1000
    --data /runs/data.jsonl --output /runs/first $(test -f /runs/first/run.json && echo --resume)'
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          securityContext: {fsGroup: 1000}
          volumes: &volumes
            - name: runs
              persistentVolumeClaim: {claimName: moe-runs}
          containers:
            - name: head
              image: moe-runtime
              env: &env
                - {name: HF_HOME, value: /runs/hub}  # every rank reads the model from the same path
              volumeMounts: &mounts
                - {name: runs, mountPath: /runs}
              resources:
                limits: {cpu: "4", memory: 32Gi}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            securityContext: {fsGroup: 1000}
            volumes: *volumes
            containers:
              - name: worker
                image: moe-runtime
                env: *env
                volumeMounts: *mounts
                resources:
                  limits: {cpu: "32", memory: 256Gi, nvidia.com/gpu: "8"}

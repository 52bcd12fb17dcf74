# A RayJob for KubeRay 1.6 or later: `kubectl apply -f kuberay.yaml`.
# Name your image, which holds Relax, relax-ray, ray[default] and SGLang, and a ReadWriteMany claim with config.yaml.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: relax
spec:
  entrypoint: >-
    env --chdir=/shared relax train config.yaml launcher.name=ray launcher.wait=900 run.dir=/shared/runs/relax
    run.ranks=16 engine.name=sglang engine.servers=8 engine.gpus_each=2
  shutdownAfterJobFinishes: true
  # If the head is lost, a new cluster goes on from the newest checkpoint.
  backoffLimit: 3
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: head
              image: &image registry.example.com/relax:latest
              env: &env
                # Compiled kernels and downloaded models outlive the pods.
                - {name: XDG_CACHE_HOME, value: /shared/cache}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: relax}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  limits: {cpu: "64", memory: 1000Gi, nvidia.com/gpu: "8"}
                volumeMounts: *mounts
            volumes: *volumes

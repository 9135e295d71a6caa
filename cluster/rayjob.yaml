# For KubeRay 1.5.1 or later, which authOptions needs: brings up a cluster, runs one sweep and
# removes the cluster again. Set the image, built from Dockerfile, give each pod imagePullSecrets if
# its registry is private, and create a ReadWriteMany claim named ugtc-results. Then:
#
#   kubectl apply -f cluster/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ugtc-sweep
spec:
  entrypoint: ugtc sweep /opt/ugtc/tune_configs/pybullet.yaml --out /results/pybullet
  runtimeEnvYAML: |
    env_vars:
      OMP_NUM_THREADS: "1"
  backoffLimit: 2  # each retry resumes the sweep
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # no trial runs beside the job's driver
      template:
        spec:
          securityContext: &user {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          volumes: &volumes
            - name: results
              persistentVolumeClaim: {claimName: ugtc-results}
          containers:
            - name: head
              image: &image registry.example.com/rllib-ugtc:0.1.0
              volumeMounts: &mounts
                - {name: results, mountPath: /results}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: samplers
        replicas: 1
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            volumes: *volumes
            containers:
              - name: sampler
                image: *image
                volumeMounts: *mounts
                resources:
                  limits: {cpu: "16", memory: 24Gi}
      - groupName: learners
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            volumes: *volumes
            containers:
              - name: learner
                image: *image
                volumeMounts: *mounts
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}

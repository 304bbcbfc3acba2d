# Kubernetes, with the KubeRay operator (1.5.1 or later). Build the Dockerfile, push the image, and
# put its name below. Check the sizes, and add your cloud's selector for spot nodes.
#
#   kubectl apply -f cluster.yaml
#   kubectl port-forward service/orch-head-svc 8265 &
#   export RAY_AUTH_TOKEN=$(kubectl get secret orch -o jsonpath='{.data.auth_token}' | base64 -d)
#   orch submit job.yaml --address http://127.0.0.1:8265
#
# For s3:// or gs://, give both service accounts below a cloud role that may use your bucket:
# on EKS with the annotation eks.amazonaws.com/role-arn, and on GKE with iam.gke.io/gcp-service-account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: orch-head  # the operator also lets this one add and remove workers
  annotations: {}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: orch-worker
  annotations: {}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: orch-runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: orch
spec:
  rayVersion: "2.61.0"  # make it the version of Ray in dist/constraints.txt
  authOptions: {mode: token}  # the operator makes the secret `orch`, and gives it to every pod
  enableInTreeAutoscaling: true
  # With v2, the operator replaces a pod whose Ray has ended, and doesn't restart it in place.
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}  # it runs drivers, and no workers
    template:
      spec:
        serviceAccountName: orch-head
        securityContext: {fsGroup: 1000}
        containers:
          - name: head
            image: &image registry.example/orch:0.1.0
            env:  # Ray then notices a lost node in 10 s, in place of a minute
              - {name: RAY_health_check_period_ms, value: "1000"}
              - {name: RAY_health_check_timeout_ms, value: "1000"}
              - {name: RAY_health_check_failure_threshold, value: "5"}
            envFrom: &secrets  # for a job's environment.secrets
              - secretRef: {name: orch-secrets, optional: true}
            resources:
              limits: {cpu: "2", memory: 8Gi}
            volumeMounts:
              - {name: runs, mountPath: /home/ray/orch}  # so runs outlive the pod
        volumes:
          - name: runs
            persistentVolumeClaim: {claimName: orch-runs}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: orch-worker
          terminationGracePeriodSeconds: 120
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: *image
              envFrom: *secrets
              # Kubernetes signals only a container's first process. This tells orch's actors, and
              # waits while they finish their step. Keep its timeout under the grace period.
              lifecycle: &drain
                preStop:
                  exec: {command: [orch, drain, --timeout, "110"]}
              resources:
                limits: {cpu: "4", memory: 14Gi, nvidia.com/gpu: "1"}
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: orch-worker
          terminationGracePeriodSeconds: 120
          containers:
            - name: worker
              image: *image
              envFrom: *secrets
              lifecycle: *drain
              resources:
                limits: {cpu: "8", memory: 16Gi}

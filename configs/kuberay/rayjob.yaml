# A bulk import on GPUs that exist only while it runs: see docs/ingestion.md. The tests check this file against the
# schemas of KubeRay 1.7, but have no container engine: it has not been run. Build ../Dockerfile with VLLM=1, make the
# Secrets as rayservice.yaml says, set the image, data and sources, and:
#
#   kubectl apply -f configs/kuberay/rayjob.yaml
#
# The GPU pods download the models that are named here. To prevent that, mount a folder of each and name the folder.
apiVersion: v1
kind: ConfigMap
metadata:
  name: viking-ray-ingest
data:
  config.toml: |
    data = "s3://my-bucket/viking"
    # No [embedding], so it is the store's: the job must embed as the service does.

    [vision]
    provider = "vllm"
    model = "Qwen/Qwen2.5-VL-7B-Instruct"
    workers = 1

    # As many engines as the remaining GPUs hold.
    [llm]
    provider = "vllm"
    model = "Qwen/Qwen2.5-32B-Instruct"
    gpus = 2
  sources.csv: |
    source,to
    s3://my-bucket/contracts,viking://resources/contracts
    https://example.com/team/api.git,viking://resources/code/api
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: viking-ray-ingest
spec:
  podSelector: &own
    matchLabels: {app.kubernetes.io/part-of: viking-ray-ingest}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *own
    - from:  # KubeRay submits and follows the job through the dashboard. Name the namespace that the operator runs in.
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: ray-system}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
        - podSelector:
            matchLabels: {ray.io/originated-from-cr-name: viking-ray-ingest, ray.io/originated-from-crd: RayJob}
      ports:
        - {port: 8265}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: viking-ray-ingest
spec:
  # The job shows as failed if any file did. The report says which, and a second run does only what is left.
  entrypoint: >-
    viking-ray ingest --config /job/config.toml --manifest /job/sources.csv
    --report s3://my-bucket/reports/ingest.parquet
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token, secretName: viking-ray-token}
    headGroupSpec:  # It lists and reads the sources. The workers parse, and run the models.
      rayStartParams: {num-cpus: "0", object-spilling-directory: /scratch/spilled}
      template:
        metadata: &member
          labels: {app.kubernetes.io/part-of: viking-ray-ingest}
        spec:
          automountServiceAccountToken: false
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          volumes: &volumes
            - {name: job, configMap: {name: viking-ray-ingest}}
            - {name: scratch, emptyDir: {medium: Memory, sizeLimit: 8Gi}}  # Git clones and Ray's spill are plaintext.
          containers:
            - name: ray
              image: &image viking-ray:0.1.0-vllm
              securityContext: &confined {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {memory: 16Gi}
              volumeMounts: &mounts
                - {name: job, mountPath: /job, readOnly: true}
                - {name: scratch, mountPath: /scratch}
              envFrom: &secrets
                - secretRef: {name: viking-ray}
              env: &env
                - {name: VIKING_RAY_SCRATCH_DIR, value: /scratch}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: "http://127.0.0.1:9/"}
                - {name: AWS_EC2_METADATA_DISABLED, value: "true"}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {object-spilling-directory: /scratch/spilled}
        template:
          metadata: *member
          spec:
            automountServiceAccountToken: false
            securityContext: *user
            volumes: *volumes
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: *image
                securityContext: *confined
                resources:  # Three GPUs of 80 GB: one for pictures, and two for the LLM. The disk is for their weights.
                  requests: {cpu: "16", memory: 128Gi, ephemeral-storage: 120Gi}
                  limits: {memory: 128Gi, nvidia.com/gpu: 3}
                volumeMounts: *mounts
                envFrom: *secrets
                env: *env

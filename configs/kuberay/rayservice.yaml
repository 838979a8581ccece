# viking-ray on Kubernetes, at http://viking-ray-serve-svc:1933. The tests check this file against the schemas of
# KubeRay 1.7, but have no container engine: it has not been run. Build ../Dockerfile, set the image and data, and:
#
#   kubectl create secret generic viking-ray --from-env-file=secrets.env
#   kubectl create secret generic viking-ray-token --from-literal=auth_token=$(openssl rand -hex 32)
#   kubectl apply -f configs/kuberay/rayservice.yaml
#
# secrets.env has VIKING_RAY_ROOT_KEY, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, any other AWS_* variable
# and, for an encrypted store, VIKING_RAY_ENCRYPTION__KEY. See docs/security.md.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: viking-ray
spec:
  podSelector: &own
    matchLabels: {app.kubernetes.io/part-of: viking-ray}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *own
    - ports:
        - {port: 1933}
    - from:  # KubeRay drives Serve through the dashboard. Name the namespace that the operator runs in.
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: ray-system}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {port: 8265}
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: viking-ray
spec:
  # A change to the pods starts a second cluster on the same store. Traffic moves when that is warm.
  upgradeStrategy: {type: NewCluster}
  serveConfigV2: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 1933}
    logging_config: {log_level: WARNING, enable_access_log: false}
    applications:
      - name: viking-ray
        import_path: viking_ray.serve.application:build
        route_prefix: /
        args:
          data: s3://my-bucket/viking
          host: 0.0.0.0
          port: 1933
          embedding: {provider: minilm}
          cluster: {replicas: 2, max_replicas: 8, shards: 4, shard_replicas: 2, shard_size: 50000}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token, secretName: viking-ray-token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", object-spilling-directory: /scratch/spilled}
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: viking-ray}
        spec:
          # On SIGTERM Ray drains the node, for RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S at most.
          terminationGracePeriodSeconds: 90
          automountServiceAccountToken: false
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          volumes: &volumes
            - {name: cache, emptyDir: {sizeLimit: 12Gi}}
            - {name: scratch, emptyDir: {medium: Memory, sizeLimit: 4Gi}}  # Git clones and Ray's spill are plaintext.
          containers:
            - name: ray
              image: &image viking-ray:0.1.0
              securityContext: &confined {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - &serve {name: serve, containerPort: 1933}  # KubeRay finds HAProxy by this name.
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
              volumeMounts: &mounts
                - {name: cache, mountPath: /cache}
                - {name: scratch, mountPath: /scratch}
              envFrom: &secrets
                - secretRef: {name: viking-ray}
              env: &env
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                - {name: RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD, value: "0"}
                - {name: RAY_SERVE_FREEZE_GC_ON_STARTUP, value: "1"}
                - {name: RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S, value: "3"}
                - {name: RAY_SERVE_HAPROXY_METRICS_ENABLED, value: "0"}
                - {name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S, value: "60"}
                - {name: PYTHONWARNINGS, value: "ignore::DeprecationWarning"}
                - {name: OMP_NUM_THREADS, value: "1"}
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "80"}
                - {name: VIKING_RAY_CACHE_DIR, value: /cache}
                - {name: VIKING_RAY_CACHE_GIB, value: "10"}
                - {name: VIKING_RAY_SCRATCH_DIR, value: /scratch}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: "http://127.0.0.1:9/"}
                - {name: AWS_EC2_METADATA_DISABLED, value: "true"}
    workerGroupSpecs:
      # KubeRay's own probe makes a worker ready when its HAProxy can reach a gateway. Serve runs HAProxy only beside
      # one, so a worker that holds just shards shows as not ready, and works all the same.
      - groupName: nodes
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        rayStartParams: {object-spilling-directory: /scratch/spilled}
        template:
          metadata:
            labels: &workers {app.kubernetes.io/part-of: viking-ray, app.kubernetes.io/component: viking-ray-node}
          spec:
            terminationGracePeriodSeconds: 90
            automountServiceAccountToken: false
            securityContext: *user
            volumes: *volumes
            topologySpreadConstraints:  # A shard's replicas are in different pods, which should not share a machine.
              - maxSkew: 1
                topologyKey: kubernetes.io/hostname
                whenUnsatisfiable: ScheduleAnyway
                labelSelector: {matchLabels: *workers}
            containers:
              - name: ray
                image: *image
                securityContext: *confined
                ports: [*serve]
                resources:
                  requests: {cpu: "4", memory: 16Gi}
                  limits: {memory: 16Gi}
                volumeMounts: *mounts
                envFrom: *secrets
                env: *env

# viking-ray as a Ray Serve application, on a cluster that is already up: serve deploy configs/serve.yaml
#
# Start Ray on every machine with RAY_AUTH_MODE=token, the AWS_* variables, VIKING_RAY_ROOT_KEY, and the variables that
# kuberay/rayservice.yaml gives its pods. Serve reads those as it starts, so a runtime_env is too late for them.
proxy_location: EveryNode
http_options: {host: 0.0.0.0, port: 1933}
logging_config: {log_level: WARNING, enable_access_log: false}
applications:
  - name: viking-ray
    import_path: viking_ray.serve.application:build
    route_prefix: /
    args:  # The keys of the configuration file. Ray's dashboard shows them, so give secrets as variables.
      data: s3://my-bucket/viking
      host: 0.0.0.0  # Beyond loopback, it does not start without VIKING_RAY_ROOT_KEY.
      port: 1933
      embedding: {provider: minilm}
      cluster:
        replicas: 2  # Gateways. Serve adds more under load, up to max_replicas.
        max_replicas: 8
        shards: 4
        shard_replicas: 2
        shard_size: 50000
        hot: {"viking://resources/docs": 4}  # More replicas for the shards that hold this subtree.

# The image of every pod. The tests have no container engine, so they do not build it. From the repository's root:
#
#   docker build -f configs/Dockerfile -t viking-ray:0.1.0 .
#   docker build -f configs/Dockerfile -t viking-ray:0.1.0-vllm --build-arg VLLM=1 .
FROM python:3.11-slim

# Any value adds vLLM and transformers. Their wheels bring CUDA, and Triton needs a compiler when it runs.
ARG VLLM=

# KubeRay probes workers with wget. git and ssh are for imports.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git openssh-client wget ${VLLM:+g++} \
    && rm -rf /var/lib/apt/lists/*

# vLLM pins some libraries to other versions than constraints.txt does.
RUN --mount=target=/source,readwrite cd /source \
    && pip install --no-cache-dir uv \
    && if [ -z "$VLLM" ]; then export UV_CONSTRAINT=constraints.txt; fi \
    && uv pip install --system --no-cache --compile-bytecode ".[s3,kms,documents${VLLM:+,vllm,transformers}]"

RUN useradd --create-home --uid 1000 viking
USER 1000
WORKDIR /home/viking

# Ray reports even that its reports are off. And a head without this file asks the cloud's metadata addresses where it is.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
RUN echo '{}' > ray_bootstrap_config.yaml

# The weights of both built-in embedders, so that no pod downloads or distils them.
RUN python -c "from viking_ray.models import loading, spec; loading.load_embedder(spec.model_named('static'))"

# The secret detector's compiled rules, so that no pod compiles them.
RUN python -c "from viking_ray.secret_scanner import mask_secrets; mask_secrets('a1b2c3d4e5f6g7h8i9')"

CMD ["viking-ray", "--help"]

# NVIDIA's Triton image with blade_opt in it. Build from the root of this repository:
#   docker build -f examples/Dockerfile -t blade-triton .
# docs/deployment.md says how to run it, and which steps have not been run.
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:25.10-py3
FROM ${TRITON_IMAGE}

# Inductor and Triton's compiler need these when they rebuild kernels for another GPU.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ python3-dev \
    && rm -rf /var/lib/apt/lists/*

# A file loads without a rebuild only on the versions that built it, so optimize in this image too.
ARG TORCH=torch==2.11.0
ARG EXTRAS=tensorrt,transformers
COPY pyproject.toml README.md /src/
COPY blade_opt /src/blade_opt
RUN pip install --no-cache-dir "${TORCH}" "/src[${EXTRAS}]" && rm -rf /src

CMD ["tritonserver", "--model-repository=/models", "--disable-auto-complete-config"]

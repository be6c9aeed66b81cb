# From the repository's root: docker build -f k8s/Dockerfile -t specdec:local .
# One image serves CPUs and GPUs: PyTorch's wheels bring CUDA's libraries, and the node brings the driver.
FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

FROM base AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make
WORKDIR /src
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheels .
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    > /requirements.txt

FROM base
# Triton compiles its launchers at run time. KubeRay starts Ray with bash, and its default probes use wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bash gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

# No virtual environment, since a login shell would drop it from PATH.
# The dependencies are gigabytes, so they have a layer that outlives changes to the source.
COPY --from=build /requirements.txt /tmp/
RUN pip install --requirement /tmp/requirements.txt
COPY --from=build /wheels /tmp/wheels
RUN pip install --no-deps /tmp/wheels/*.whl

RUN useradd --uid 1000 --create-home specdec && install --directory --owner specdec /models
# Some clusters mount the NVIDIA driver here, and do not tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV HF_HOME=/models RAY_USAGE_STATS_ENABLED=0
USER 1000:1000
WORKDIR /home/specdec
# Without this file, Ray's dashboard asks three clouds' metadata services where it runs.
RUN echo '{}' > ray_bootstrap_config.yaml

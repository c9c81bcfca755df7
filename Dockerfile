FROM python:3.12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN python -m venv /opt/foveal
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/root/.cache/pip /opt/foveal/bin/pip install ".[cuda]"

FROM python:3.12-slim
# The CPU kernels link to libgomp, and Triton compiles its launchers with gcc.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 gcc libc6-dev tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 foveal \
    && install -d -o foveal /models /cores
COPY --from=build /opt/foveal /opt/foveal
# GKE mounts the driver at /usr/local/nvidia, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
ENV PATH=/opt/foveal/bin:$PATH:/usr/local/nvidia/bin HF_HOME=/models FOVEAL_HOST=0.0.0.0
ENV FOVEAL_CACHE_DIR=/models/foveal
# A number, so that Kubernetes can tell that it is not root.
USER 1000
EXPOSE 8000
# As process 1, a service would ignore SIGTERM until its model had loaded.
ENTRYPOINT ["tini", "-s", "--", "foveal"]
CMD ["serve", "HuggingFaceTB/SmolVLM-256M-Instruct"]

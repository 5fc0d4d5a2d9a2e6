# One image for every role: command line, Prefect server and worker, Dask scheduler and worker.
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY impute_dask impute_dask
RUN python -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint constraints.txt '.[s3,delta]'

FROM python:3.11-slim
# LightGBM needs OpenMP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home impute
COPY --from=build /opt/venv /opt/venv
# The installed package is read-only, so what is written at run time goes to the home folder.
ENV PATH=/opt/venv/bin:$PATH \
    NUMBA_CACHE_DIR=/home/impute/.cache/numba \
    PREFECT_SERVER_UI_STATIC_DIRECTORY=/home/impute/.cache/prefect-ui \
    OPENBLAS_NUM_THREADS=1 \
    DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false
USER 1000
WORKDIR /home/impute
CMD ["impute-dask", "--help"]

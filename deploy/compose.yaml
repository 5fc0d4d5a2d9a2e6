# Prefect, a Dask cluster and S3 on one machine: ./make-secrets.sh && docker compose up --build
name: impute-dask

x-image: &image
  image: impute-dask
  build: ..
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-dask: &dask
  <<: *image
  configs:
    - {source: dask, target: /etc/dask/dask.yaml}
  secrets:
    - {source: ca, target: /etc/dask-tls/ca.pem}
    - {source: certificate, target: /etc/dask-tls/dask.pem}
    - {source: key, target: /etc/dask-tls/dask.key}

x-s3-client: &s3-client
  AWS_ENDPOINT_URL: http://s3:9000
  AWS_DEFAULT_REGION: us-east-1
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?run make-secrets.sh}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run make-secrets.sh}

x-prefect-client: &prefect-client
  PREFECT_API_URL: http://prefect-server:4200/api
  PREFECT_UI_URL: http://127.0.0.1:4200
  PREFECT_API_AUTH_STRING: ${PREFECT_AUTH:?run make-secrets.sh}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make-secrets.sh}
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [database]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, prefect]
      interval: 5s
      retries: 20

  prefect-server:
    <<: *image
    command: [prefect, server, start, --host, 0.0.0.0]
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD:?run make-secrets.sh}@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: ${PREFECT_AUTH:?run make-secrets.sh}
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      PREFECT_SERVER_UI_API_URL: /api
    ports: ["127.0.0.1:4200:4200"]
    networks: [default, database]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:4200/api/health').raise_for_status()"]
      interval: 5s
      retries: 60

  # Runs the flows, and so drives the Dask cluster. It creates its work pool.
  prefect-worker:
    <<: *dask
    command: [prefect, worker, start, --pool, impute-dask, --type, process]
    environment:
      <<: [*prefect-client, *s3-client]
    depends_on:
      prefect-server: {condition: service_healthy}

  # Runs once, and again if the work pool was not there yet.
  deployments:
    <<: *image
    command: [prefect, --no-prompt, deploy, --all]
    restart: on-failure:10
    environment: *prefect-client
    configs:
      - {source: deployments, target: /home/impute/prefect.yaml}
    depends_on: [prefect-worker]

  dask-scheduler:
    <<: *dask
    command: [dask, scheduler, --protocol, tls, --port, "8786", --dashboard-address, ":8787"]
    ports: ["127.0.0.1:8787:8787"]

  dask-worker:
    <<: *dask
    command: [dask, worker, "tls://dask-scheduler:8786", --nthreads, "2", --memory-limit, 4GB, --no-dashboard]
    environment: *s3-client
    deploy: {replicas: 2}
    depends_on: [dask-scheduler]

  s3:
    image: minio/minio:RELEASE.2025-09-07T16-13-09Z
    restart: unless-stopped
    command: [server, /data]
    environment:
      MINIO_ROOT_USER: ${S3_ACCESS_KEY:?run make-secrets.sh}
      MINIO_ROOT_PASSWORD: ${S3_SECRET_KEY:?run make-secrets.sh}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["s3:/data"]

  bucket:
    <<: *image
    command: [python, -c, "import s3fs; s3fs.S3FileSystem().makedirs('data', exist_ok=True)"]
    restart: on-failure:10
    environment: *s3-client
    depends_on: [s3]

configs:
  dask: {file: dask.yaml}
  deployments: {file: prefect.yaml}

secrets:
  ca: {file: tls/ca.pem}
  certificate: {file: tls/dask.pem}
  key: {file: tls/dask.key}

networks:
  database: {internal: true}

volumes:
  postgres:
  s3:

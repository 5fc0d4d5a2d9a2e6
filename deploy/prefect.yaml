# Deployments for a work pool: prefect deploy --all --prefect-file deploy/prefect.yaml
name: impute-dask

# The flows come from the installed package, so there is no code to fetch.
pull: []

definitions:
  pool: &pool
    name: impute-dask
  job: &job
    input: s3://data/sales
    output: s3://data/sales-filled
    method: mice
    engine: {scheduler: "tls://dask-scheduler:8786"}
    retries: 2

deployments:
  - name: sales
    entrypoint: impute_dask.orchestration.flows.nightly
    work_pool: *pool
    parameters: *job
    concurrency_limit: 1
    schedules:
      - {cron: "30 2 * * *", timezone: Europe/Berlin}

  - name: sales
    entrypoint: impute_dask.orchestration.flows.reprocess
    work_pool: *pool
    parameters: *job
    concurrency_limit: 1

  - name: any-dataset
    entrypoint: impute_dask.orchestration.flows.impute
    work_pool: *pool
    parameters:
      engine: {scheduler: "tls://dask-scheduler:8786"}
      retries: 2

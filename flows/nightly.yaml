# New, changed and late partitions, every night, under the model of the first run.
name: sales
input: s3://data/sales
output: s3://data/sales-filled
incremental: true
recipe:
  key: [order_id]
  columns:
    discount: {min: 0, max: 1}
  steps:
    - {method: median, columns: [weight], by: [product]}
    - {method: mice}
  checks: {max_filled: 0.3, replaced: drop, deleted: drop}   # a maintained table
schedule: {cron: "30 2 * * *", timezone: Europe/Berlin}
engine:
  memory_limit: 4GB
  # scheduler: tls://dask-scheduler:8786   # the one line that moves the work to a cluster
retries: 3
retry_delay: 300

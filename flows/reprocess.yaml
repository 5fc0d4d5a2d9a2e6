# Nights as usual, and on the first of each month a new model for this year's partitions,
# fitted on those since July.
name: sensors
input: s3://data/sensors
output: s3://data/sensors-filled
incremental: true
recipe:
  steps: [mice]
  checks: {replaced: drop}   # old partitions expire
schedule: {cron: "30 2 * * *", timezone: America/Chicago}
reprocess:
  start: day=2026-01-01
  refit: true
  fit_from: day=2025-07-01
  schedule: {cron: "0 12 1 * *", timezone: America/Chicago}

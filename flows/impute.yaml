# One dataset, fitted and filled anew whenever it has changed. This job runs as it stands:
#   impute-dask serve flows/impute.yaml
input: ../impute_dask/demo/weather
output: weather-filled
recipe: ../impute_dask/demo/recipe.yaml
schedule: {cron: "*/5 * * * *", timezone: America/New_York}

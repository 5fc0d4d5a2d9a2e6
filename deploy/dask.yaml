# Dask's settings for the scheduler, the workers and the driver alike. Whoever connects to a
# scheduler can run code on the workers, so each side must show a certificate from our authority.
distributed:
  comm:
    require-encryption: true
    default-scheme: tls
    tls:
      ca-file: /etc/dask-tls/ca.pem
      scheduler: {cert: /etc/dask-tls/dask.pem, key: /etc/dask-tls/dask.key}
      worker: {cert: /etc/dask-tls/dask.pem, key: /etc/dask-tls/dask.key}
      client: {cert: /etc/dask-tls/dask.pem, key: /etc/dask-tls/dask.key}
  scheduler:
    # The dashboard has no password, so it serves charts but no logs, stacks or proxy.
    http:
      routes: [distributed.http.health, distributed.http.statics]
    dashboard:
      bokeh-application:
        allow_websocket_origin: ["127.0.0.1:8787", "localhost:8787"]
  dashboard:
    link: http://127.0.0.1:8787/status

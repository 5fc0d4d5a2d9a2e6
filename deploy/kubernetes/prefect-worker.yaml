# Runs the flows, and so drives the Dask cluster.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefect-worker
spec:
  replicas: 1
  selector:
    matchLabels: {app: impute-dask-driver}
  template:
    metadata:
      labels: {app: impute-dask-driver}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: impute-dask
          args: [prefect, worker, start, --pool, impute-dask, --type, process]
          envFrom:
            - secretRef: {name: impute-dask-prefect}
            - secretRef: {name: impute-dask-storage}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/dask, readOnly: true}
            - {name: tls, mountPath: /etc/dask-tls, readOnly: true}
      volumes:
        - {name: settings, configMap: {name: dask-settings}}
        - {name: tls, secret: {secretName: dask-tls}}

# Only the cluster's own pods and the driver reach Dask. Its HTTP ports have no password.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dask
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: dask}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dask.org/cluster-name: dask}
        - podSelector:
            matchLabels: {app: impute-dask-driver}

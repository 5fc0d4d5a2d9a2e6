# For a Kubernetes cluster with the Dask operator: kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kubernetes/dask-cluster.yaml
  - kubernetes/prefect-worker.yaml
  - kubernetes/network-policy.yaml
images:
  - {name: impute-dask, newName: YOUR-REGISTRY/impute-dask, newTag: YOUR-TAG}
configMapGenerator:
  - name: dask-settings
    files: [dask.yaml]
secretGenerator:
  - name: dask-tls
    files: [tls/ca.pem, tls/dask.pem, tls/dask.key]
generatorOptions:
  # Kustomize would not rename the references inside a DaskCluster.
  disableNameSuffixHash: true

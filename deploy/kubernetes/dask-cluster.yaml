# The operator names the scheduler's service after the cluster: dask-scheduler.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: dask
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      securityContext: &pod-security
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: impute-dask
          args: [dask, scheduler, --protocol, tls, --port, "8786", --dashboard-address, ":8787"]
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext: &container-security
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: settings, mountPath: /etc/dask, readOnly: true}
            - {name: tls, mountPath: /etc/dask-tls, readOnly: true}
      volumes: &volumes
        - {name: settings, configMap: {name: dask-settings}}
        - {name: tls, secret: {secretName: dask-tls}}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: dask
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
  worker:
    replicas: 4
    spec:
      automountServiceAccountToken: false
      securityContext: *pod-security
      containers:
        - name: worker
          image: impute-dask
          args:
            - dask
            - worker
            - tls://dask-scheduler:8786
            - --name=$(DASK_WORKER_NAME)
            - --nthreads=2
            - --memory-limit=4GiB
            - --no-dashboard
          envFrom:
            - secretRef: {name: impute-dask-storage}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext: *container-security
          volumeMounts: *mounts
      volumes: *volumes

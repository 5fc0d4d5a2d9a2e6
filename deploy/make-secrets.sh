#!/bin/sh
# Writes random passwords to .env and Dask's certificates to tls/, beside this script or in the
# folder that is given. What is already there is kept.
set -eu
cd "${1:-$(dirname "$0")}"
umask 077

if [ ! -e .env ]; then
    cat > .env <<END
PREFECT_AUTH=admin:$(openssl rand -hex 24)
POSTGRES_PASSWORD=$(openssl rand -hex 24)
S3_ACCESS_KEY=$(openssl rand -hex 10)
S3_SECRET_KEY=$(openssl rand -hex 24)
END
fi

if [ ! -e tls/dask.pem ]; then
    mkdir -p tls
    cd tls
    certificate() {
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 825 "$@"
    }
    certificate -subj "/CN=impute-dask authority" -keyout ca.key -out ca.pem \
        -addext keyUsage=critical,keyCertSign
    certificate -subj /CN=impute-dask -keyout dask.key -out dask.pem -CA ca.pem -CAkey ca.key \
        -addext basicConstraints=critical,CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth
    # The containers' user must read these. The folder's own mode keeps other users out.
    chmod 644 ca.pem dask.pem dask.key
fi

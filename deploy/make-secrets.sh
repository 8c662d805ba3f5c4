#!/bin/sh
# Generate the compose stack's missing secrets under the directory $1. Each service mounts only its own subdirectory.
set -eu
cd "$1"
for file in service/liquid_teach_token service/liquid_predict_token grafana/admin_password; do
    [ -s "$file" ] || head -c 24 /dev/urandom | od -An -tx1 | tr -d ' \n' >"$file"
done
cp service/liquid_predict_token prometheus/

#!/usr/bin/env bash
# Runs a Spark master and two single-core workers on loopback, in separate directories, until interrupted.
#
#   infra/spark_standalone.sh [DIRECTORY] [PORT]
#
# Activate the environment that has EffiCare first: the workers run its Python.
set -euo pipefail

directory=${1:-runs/spark}
port=${2:-7077}
export SPARK_LOCAL_IP=127.0.0.1
trap 'jobs -p | xargs -r kill' EXIT

mkdir -p "$directory"/worker-{1,2}
directory=$(realpath "$directory")
spark-class org.apache.spark.deploy.master.Master --host 127.0.0.1 --port "$port" --webui-port 0 &
for worker in "$directory"/worker-{1,2}; do
  SPARK_LOCAL_DIRS=$worker spark-class org.apache.spark.deploy.worker.Worker \
    --host 127.0.0.1 --webui-port 0 --cores 1 --memory 2g --work-dir "$worker" "spark://127.0.0.1:$port" &
done
echo "Pass --master spark://127.0.0.1:$port"
wait -n

# Spark, and MLflow on PostgreSQL with an object store. Set DATABASE_PASSWORD (letters and digits),
# AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, then: docker compose -f infra/compose.yaml up
name: efficare

x-efficare: &efficare
  image: efficare:cpu
  pull_policy: never
  environment:
    AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?}
    AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?}
    AWS_ENDPOINT_URL: http://objects:9000
    MLFLOW_TRACKING_URI: http://mlflow:5000

services:
  database:
    image: postgres:17
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?}
    healthcheck: {test: [CMD, pg_isready, --host, 127.0.0.1], interval: 2s, retries: 30}
    volumes: ["database:/var/lib/postgresql/data"]

  objects:
    build: {context: ., dockerfile: objects.Dockerfile}
    entrypoint: [sh, -c]
    command: ["mkdir -p /data/efficare && exec minio server /data --address 0.0.0.0:9000"]
    environment:
      MINIO_ROOT_USER: ${AWS_ACCESS_KEY_ID:?}
      MINIO_ROOT_PASSWORD: ${AWS_SECRET_ACCESS_KEY:?}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["objects:/data"]

  # This service builds the image, and the others wait for it.
  mlflow:
    <<: *efficare
    build: {context: .., dockerfile: infra/Dockerfile}
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --workers 1
      --allowed-hosts mlflow:5000,localhost:5000,127.0.0.1:5000
      --backend-store-uri postgresql+psycopg2://mlflow:${DATABASE_PASSWORD:?}@database:5432/mlflow
      --artifacts-destination s3://efficare/mlflow
    depends_on: {database: {condition: service_healthy}, objects: {condition: service_started}}
    ports: ["127.0.0.1:5000:5000"]

  spark:
    <<: *efficare
    command: spark-class org.apache.spark.deploy.master.Master --host spark
    depends_on: [mlflow]

  worker:
    <<: *efficare
    command: spark-class org.apache.spark.deploy.worker.Worker --work-dir work spark://spark:7077
    depends_on: [spark]
    deploy: {replicas: 2}

volumes: {database: {}, objects: {}}

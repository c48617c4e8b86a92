# MinIO no longer publishes images. This is conda-forge's build, the one that the tests run.
FROM condaforge/miniforge3:24.11.3-2
RUN conda install --yes minio-server=2025.01.20.14.49.07 && conda clean --all --yes

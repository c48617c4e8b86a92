# Training on the four GPUs of one node. A restarted pod resumes from the last checkpoint.
# It needs a volume claim named efficare with the dataset in data/buckets, and a secret named efficare
# with MLFLOW_TRACKING_URI.
apiVersion: batch/v1
kind: Job
metadata:
  name: efficare-train
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: train
          image: efficare:cuda
          command: [torchrun, --standalone, --nproc-per-node=gpu, -m, --, trainer.train, --resume]
          envFrom: [{secretRef: {name: efficare}}]
          resources:
            requests: {cpu: "8"}
            limits: {memory: 24Gi, nvidia.com/gpu: 4}
          volumeMounts:
            - {name: work, mountPath: /home/ubuntu/work}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: work, persistentVolumeClaim: {claimName: efficare}}
        - {name: shared-memory, emptyDir: {medium: Memory}}

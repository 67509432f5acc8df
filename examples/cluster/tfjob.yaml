# Kubeflow's TFJob. The operator gives each pod TF_CONFIG.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: digits
spec:
  tfReplicaSpecs:
    Worker:
      replicas: 3
      # With --max_restarts, the other pods wait for one that is replaced.
      restartPolicy: OnFailure
      template:
        metadata:
          annotations:
            sidecar.istio.io/inject: "false"
        spec:
          terminationGracePeriodSeconds: 120 # Time to save and upload a checkpoint.
          containers:
            - name: tensorflow # The operator looks for this name.
              image: neurst-like
              command: [python, -m, trainer]
              args:
                - --backend=multi_worker_mirrored
                - --gin_file=configs/digits.gin
                - --model_dir=s3://my-bucket/digits
                - --max_restarts=5
              envFrom:
                - secretRef:
                    name: s3-credentials
              resources:
                limits: {cpu: "2", memory: 4Gi}
  runPolicy:
    backoffLimit: 10

# Kubeflow's MPIJob. The launcher pod runs mpirun, which starts one replica in each slot.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: digits
spec:
  slotsPerWorker: 2
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 5 # Each new mpirun resumes from the last checkpoint.
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          containers:
            - name: launcher
              image: neurst-like
              # An ssh session has none of its pod's environment, so -x passes on what is needed.
              command:
                - mpirun
                - --allow-run-as-root
                - --bind-to
                - none
                - -x
                - AWS_ACCESS_KEY_ID
                - -x
                - AWS_SECRET_ACCESS_KEY
                - /opt/venv/bin/python
                - -m
                - trainer
              args:
                - --backend=horovod
                - --gin_file=configs/digits.gin
                - --model_dir=s3://my-bucket/digits
              envFrom:
                - secretRef:
                    name: s3-credentials
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: worker
              image: neurst-like
              command: [/usr/sbin/sshd, -De]
              resources:
                limits: {cpu: "2", memory: 4Gi}

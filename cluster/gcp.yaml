# Google Compute Engine: a small head, and GPU or CPU workers on Spot VMs, started as jobs ask for them.
# This machine needs `pip install google-api-python-client cryptography`, and credentials.
# Replace each my-project. Check the zone (also in diskType), the image, the types and the counts.
# `ray up` makes the head's service account. Make the workers' once, and let it use your bucket:
#
#   gcloud iam service-accounts create orch-worker --project my-project
#   gcloud storage buckets add-iam-policy-binding gs://my-bucket --role roles/storage.objectAdmin \
#     --member serviceAccount:orch-worker@my-project.iam.gserviceaccount.com
#
#   ray up cluster.yaml                             # from this file's folder
#   orch submit job.yaml --cluster cluster.yaml
#   ray down cluster.yaml                           # after `orch fetch`: the head's disk goes too
cluster_name: orch
# Before Ray 2.61, `ray up` refuses this key. Upgrade Ray instead of removing it.
auth_mode: token  # `ray up` makes ~/.ray/auth_token, and copies it to every node
max_workers: 16
idle_timeout_minutes: 5
provider:
  type: gcp
  project_id: my-project
  region: us-central1
  availability_zone: us-central1-a
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs drivers, and no workers
    node_config:
      machineType: n2-standard-4
      disks: &disk
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            diskType: zones/us-central1-a/diskTypes/pd-balanced  # G2 machines take no pd-standard
            # Ubuntu, with a GPU driver
            sourceImage: projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accelerator-2204-amd64-with-nvidia-580
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      machineType: g2-standard-4  # with one L4
      disks: *disk
      serviceAccounts: &account
        - email: orch-worker@my-project.iam.gserviceaccount.com
          scopes: ["https://www.googleapis.com/auth/cloud-platform"]
      scheduling: &spot
        provisioningModel: SPOT
        instanceTerminationAction: DELETE  # or a stopped machine and its disk would stay
        preemptionNoticeDuration: {seconds: "120"}  # or it would shut down as it gives notice
        onHostMaintenance: TERMINATE
        automaticRestart: false
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      machineType: n2-highcpu-16
      disks: *disk
      serviceAccounts: *account
      scheduling: *spot

# `orch init` has put this orch in ./dist, with this machine's versions of its packages in
# constraints.txt. In a clone of orch, `uv build --wheel` makes the wheel; see docs/clusters.md.
file_mounts: {~/orch-dist: ./dist}
setup_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=600 update -qq && sudo apt-get -o DPkg::Lock::Timeout=600 install -qq g++ python3-pip
  - |
    set -e
    test -x ~/orch-tools/bin/uv || python3 -m pip install --quiet --target ~/orch-tools uv
    ~/orch-tools/bin/uv venv --quiet --allow-existing --python 3.11 ~/orch-env
    extra=$(nvidia-smi >/dev/null 2>&1 && echo [gpu] || true)
    touch ~/orch-dist/constraints.txt
    ~/orch-tools/bin/uv pip install --quiet --python ~/orch-env --compile-bytecode \
      --constraints ~/orch-dist/constraints.txt \
      --reinstall-package orch "$(ls -t ~/orch-dist/orch-*.whl | head -1)$extra" \
      google-api-python-client cryptography
  # At the top, because a .bashrc often stops early when it has no terminal.
  - |
    grep -qs orch-env ~/.bashrc || {
      { echo 'export PATH=~/orch-env/bin:$PATH'; cat ~/.bashrc; } >~/.bashrc.orch
      mv ~/.bashrc.orch ~/.bashrc
    }
  - orch doctor  # builds Horovod, once for each node
head_setup_commands: []

# Ray's API stays on the head's loopback, where orch reaches it through ssh.
# The three health settings have Ray notice a lost node in 10 s, in place of a minute.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n "$(ulimit -Hn)"; RAY_health_check_period_ms=1000
    RAY_health_check_timeout_ms=1000 RAY_health_check_failure_threshold=5
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --metrics-export-port=8080 --disable-usage-stats --num-cpus=0
# With ORCH_SPOT_NOTICES, orch's actors ask the machine's metadata service whether it is being taken back.
worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n "$(ulimit -Hn)"; ORCH_SPOT_NOTICES=gcp
    ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080

# Amazon EC2: a small head, and GPU or CPU workers on spot instances, started as jobs ask for them.
# This machine needs `pip install boto3`, and credentials. Check the region, the types and the counts.
# First make the nodes' roles, as the top of roles.yaml says. Your own login must be allowed
# iam:PassRole for the head's role, and ssm:GetParameters for the image.
# An account's quota of GPU spot instances starts at 0. Ask for more under Service Quotas.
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
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs drivers, and no workers
    node_config:
      InstanceType: m6i.xlarge
      # The region's newest Deep Learning Base image: Ubuntu 24.04, with a GPU driver and CUDA.
      # Ray's default is Ubuntu 18.04, which is too old for orch. An ami-... id holds one version.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: orch-head}
      MetadataOptions: &metadata {HttpTokens: required}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g5.xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      IamInstanceProfile: {Name: orch-worker}
      MetadataOptions: *metadata
      BlockDeviceMappings: *disk
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      InstanceType: c6i.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      IamInstanceProfile: {Name: orch-worker}
      MetadataOptions: *metadata
      BlockDeviceMappings: *disk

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
      --reinstall-package orch "$(ls -t ~/orch-dist/orch-*.whl | head -1)$extra" boto3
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
    ulimit -n "$(ulimit -Hn)"; ORCH_SPOT_NOTICES=aws
    ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080

# A CPU head and autoscaling spot GPU workers on AWS. From the checkout: ray up cluster.yaml
# This file passes Ray's schema, but has not been launched. See docs/clusters.md.
cluster_name: vaeclip
max_workers: 16
idle_timeout_minutes: 5

# With no security group given, Ray makes one that admits SSH and traffic between its own nodes, and nothing else.
# Reach the job server through SSH: ray dashboard cluster.yaml
provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  head_image: rayproject/ray:2.61.0-py311-cpu
  container_name: vaeclip
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # it drives jobs, and leaves their work to the workers
    node_config:
      InstanceType: m7i.2xlarge
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 16, GPU: 1}
    node_config:
      InstanceType: g6.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      # Ray creates this profile for the head. Replace it with one that reaches only your buckets.
      IamInstanceProfile: {Name: ray-autoscaler-v1}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}

file_mounts:
  ~/vaeclip: .
rsync_exclude: ["**/.git", "**/.venv*", "**/mlruns", "**/mlflow.db"]

setup_commands:
  - cd ~/vaeclip && pip install -c constraints.txt ".[s3]"

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats

# For Ray's cluster launcher: CPU samplers on spot instances, GPU learners on demand.
# It needs `pip install '.[cluster]' boto3` here, and these from you:
#
# - docker.image, built from Dockerfile. For a private registry, add its `docker login` to
#   initialization_commands.
# - ImageId, an AMI with Docker and a driver for CUDA 13. Ray's default is an Ubuntu 18.04. The newest:
#     aws ssm get-parameter --region us-west-2 --query Parameter.Value --name \
#       /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
# - Two instance profiles, whose roles can write to your bucket. The head's also needs EC2 access
#   and iam:PassRole on the workers' role, which Ray's default role lacks.
#
# Then:
#
#   ray up cluster/aws.yaml
#   ray dashboard cluster/aws.yaml    # keeps running: it forwards the job server's port
#   ray job submit --address http://127.0.0.1:8265 --runtime-env cluster/runtime_env.yaml -- \
#       ugtc sweep tune_configs/pybullet.yaml --out s3://BUCKET/pybullet
#   ray down cluster/aws.yaml
cluster_name: ugtc
auth_mode: token
max_workers: 10
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/rllib-ugtc:0.1.0
  container_name: ugtc
  run_options: [--ulimit nofile=65536:65536]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # no trial runs beside the job's driver
    node_config:
      InstanceType: m7a.xlarge
      ImageId: &ami ami-SET-ME
      IamInstanceProfile: {Name: ugtc-head}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  samplers:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      InstanceType: c7a.4xlarge
      ImageId: *ami
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: &profile {Name: ugtc-worker}
      BlockDeviceMappings: *disk
  learners:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *ami
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk

initialization_commands: []

# The image has everything; the launcher's defaults would install a nightly Ray.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076

# For `ray job submit --runtime-env`. It sends the current folder, with your envs and sweep files,
# to every node. Libraries come from the nodes' image: see Dockerfile.
working_dir: .
excludes: [/.git, /.venv, /runs, /sweeps]
env_vars:
  OMP_NUM_THREADS: "1"  # the setting num_threads raises it where asked

"""The files in cluster/ that describe machines elsewhere: checked here, never launched."""

import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import ray
import yaml
from jsonschema import ValidationError
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.runtime_env import RuntimeEnv

from rllib_ugtc.tune.sweep_file import SweepFile

ROOT = Path(__file__).parents[1]
CLUSTER = ROOT / "cluster"
DOCKERFILE = (CLUSTER / "Dockerfile").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def load(name):
    return yaml.safe_load((CLUSTER / name).read_text())


def test_the_launcher_file_fits_rays_schema():
    config = prepare_config(load("aws.yaml"))
    validate_config(config)
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []
    kinds = config["available_node_types"]
    assert "GPU" in kinds["learners"]["resources"] and "GPU" not in kinds["samplers"]["resources"]
    profiles = {name: kind["node_config"]["IamInstanceProfile"] for name, kind in kinds.items()}
    assert profiles["head"] != profiles["samplers"] == profiles["learners"]
    assert all("ImageId" in kind["node_config"] for kind in kinds.values())
    with pytest.raises(ValidationError):
        validate_config(config | {"max_worker": 1})


def test_the_runtime_envs_are_valid_and_agree():
    submitted = RuntimeEnv(**load("runtime_env.yaml"))
    inline = RuntimeEnv(**yaml.safe_load(load("rayjob.yaml")["spec"]["runtimeEnvYAML"]))
    assert set(submitted) <= RuntimeEnv.known_fields
    assert submitted.env_vars() == inline.env_vars()


def test_every_pod_of_the_rayjob_has_the_image_and_the_results():
    job = load("rayjob.yaml")["spec"]
    cluster = job["rayClusterSpec"]
    assert cluster["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    *_, sweep, _, out = shlex.split(job["entrypoint"])
    workdir = re.search(r"^WORKDIR (.*)", DOCKERFILE, re.MULTILINE)[1]
    SweepFile.read(ROOT / Path(sweep).relative_to(workdir))
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        (container,) = group["template"]["spec"]["containers"]
        assert container["image"] == load("aws.yaml")["docker"]["image"]
        assert container["image"].endswith(f"{PROJECT['name']}:{PROJECT['version']}")
        assert any(Path(out).is_relative_to(m["mountPath"]) for m in container["volumeMounts"])


def test_the_dockerfile_asks_for_files_and_extras_that_exist():
    for line in re.findall(r"^COPY (?!--from)(.*)", DOCKERFILE, re.MULTILINE):
        assert all((ROOT / source).exists() for source in line.split()[:-1]), line
    extras = re.search(r'"\.\[(.*?)\]"', DOCKERFILE)[1].split(",")
    assert set(extras) <= PROJECT["optional-dependencies"].keys()


def test_the_image_has_the_projects_python_and_what_rays_launcher_reads():
    python = (ROOT / ".python-version").read_text().strip()
    assert PROJECT["requires-python"].startswith(f">={python}")
    assert set(re.findall(r"^FROM python:([\d.]+)", DOCKERFILE, re.MULTILINE)) == {python}
    variables = " ".join(re.findall(r"^ENV (.*)", DOCKERFILE, re.MULTILINE)).split()
    assert {"HOME=/home/ray", "NVIDIA_VISIBLE_DEVICES=all"} <= set(variables)


@pytest.mark.parametrize(
    ("linter", "name"), [("shellcheck", "slurm.sh"), ("hadolint", "Dockerfile")]
)
def test_linters(linter, name):
    if not shutil.which(linter):
        pytest.skip(f"{linter} is not installed")
    subprocess.run([linter, CLUSTER / name], check=True)


def slurm_job(tmp_path, python, **variables):
    stand_ins = {
        "scontrol": "printf 'a\\nb\\nc\\n'",
        "getent": "echo 192.0.2.1 STREAM a",
        "srun": f'echo "$@" >> {tmp_path}/steps',
        # Either makes the token, or waits for as many nodes as its fourth argument says.
        "python": f'[ -z "$4" ] || {python}',
    }
    (tmp_path / "steps").touch()
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "[a-c]", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "4"}
    return subprocess.run(
        [CLUSTER / "slurm.sh", "sh", "-c", "echo $RAY_ADDRESS; exit 3"],
        env=slurm | variables | {"PATH": f"{tmp_path}:/usr/bin:/bin"},
        capture_output=True,
        text=True,
        timeout=60,
    )


def test_the_slurm_script_gives_up_on_a_head_that_never_answers(tmp_path):
    job = slurm_job(tmp_path, "exec sleep 800", UGTC_WAIT_SECONDS="1")
    assert job.returncode == 1 and "fewer than 1 Ray nodes came up" in job.stderr


def test_the_slurm_script_starts_every_node_and_then_becomes_the_command(tmp_path):
    job = slurm_job(tmp_path, f'until [ "$(wc -l < {tmp_path}/steps)" -ge "$4" ]; do :; done')
    assert (job.returncode, job.stdout) == (3, "192.0.2.1:20007\n")
    head, *workers = sorted((tmp_path / "steps").read_text().splitlines())
    assert "--nodelist=a" in head and "--head --node-ip-address=192.0.2.1 --port=20007" in head
    assert [step.split()[-1] for step in workers] == ["--address=192.0.2.1:20007"] * 2

"""`ugtc evaluate --video`, with no display."""

import json

import imageio_ffmpeg
import pytest
from helpers import sets, ugtc


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        monkeypatch.setenv(name, "")  # so that it is put back, whoever sets it
        monkeypatch.delenv(name)


def train(env, path, *more):
    arguments = "--steps", 32, "--out", path, *sets(evaluation_duration=1), *more
    assert ugtc("train", "ppo", env, "--no-preset", *arguments).status == 0
    return path


@pytest.mark.parametrize(
    ("env", "name"),
    [("CartPole-v1", "a.mp4"), ("IndoorEscape-v0", "-b c.GIF"), ("HopperBulletEnv-v0", "a.webm")],
)
def test_the_video_has_a_frame_for_each_state_of_the_episode(env, name, tmp_path):
    run = train(env, tmp_path / "run", "--set", "env_config.max_episode_steps=12")
    outcome = ugtc("evaluate", run, "--episodes", 1, "--video", tmp_path / name, "--json")
    about, *frames = imageio_ffmpeg.read_frames(
        tmp_path / name, output_params=["-fps_mode", "passthrough"]
    )
    assert len(frames) == json.loads(outcome.out)["length_mean"] + 1
    assert min(about["size"]) >= 100 and len(set(frames[0])) > 2
    assert env == "IndoorEscape-v0" or frames[0] != frames[-1]
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted([name, "run"])


def test_what_cannot_be_recorded_is_refused(tmp_path):
    run = train("toy_envs:Constant", tmp_path / "run")
    for name, cause in (("a.mp4", "no render mode 'rgb_array'"), ("a.txt", "must end in .mp4")):
        outcome = ugtc("evaluate", run, "--video", tmp_path / name)
        assert outcome.status == 2 and cause in outcome.err
    assert list(tmp_path.iterdir()) == [run]


def test_a_video_that_could_not_be_written_is_an_error_and_replaces_nothing(tmp_path, monkeypatch):
    run, video, failing = (
        train("IndoorEscape-v0", tmp_path / "run"),
        tmp_path / "a.mp4",
        tmp_path / "f",
    )
    video.write_text("an earlier video")
    failing.write_text("#!/bin/sh\ncat > /dev/null\nexit 3\n")
    failing.chmod(0o755)
    monkeypatch.setattr(imageio_ffmpeg, "get_ffmpeg_exe", lambda: failing)
    outcome = ugtc("evaluate", run, "--video", video)
    assert (
        outcome.status == 1 and f"cannot write {video}: ffmpeg ended with status 3" in outcome.err
    )
    assert video.read_text() == "an earlier video"

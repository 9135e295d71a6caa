"""One episode of a policy as a video. Needs no display."""

import os
import sys
import warnings
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import gymnasium as gym
import numpy as np

from rllib_ugtc.agent.agent import Agent
from rllib_ugtc.envs.batches import EnvList
from rllib_ugtc.envs.isolation import Isolation
from rllib_ugtc.envs.quiet import quiet
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.envs.stepper import close_batch
from rllib_ugtc.errors import InputError, needs_extra
from rllib_ugtc.runs.files import replacing
from rllib_ugtc.sampling.evaluation import Evaluator
from rllib_ugtc.settings.schema import Settings

# ffmpeg's options, by the file's ending. Players want even sides, and this pixel format.
_PLAYABLE = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -pix_fmt yuv420p"
FORMATS = {
    ".mp4": f"-f mp4 {_PLAYABLE}",
    ".webm": f"-f webm -c:v libvpx {_PLAYABLE}",
    ".gif": "-f gif",
}
# By default these libraries look for a window, or a sound card.
_HEADLESS = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
_HEADLESS |= {"MUJOCO_GL": "egl"} if sys.platform == "linux" else {}


class _Camera(gym.Wrapper):
    """Streams each frame to ffmpeg, so that a long episode takes no more memory than a short."""

    def __init__(self, env: gym.Env, path: Path, options: str) -> None:
        super().__init__(env)
        self.output = [*options.split(), str(path.absolute())]
        self.ffmpeg: Any = None
        self.recording = True

    def step(self, action: Any) -> Any:
        if not self.recording:
            return super().step(action)
        if self.ffmpeg is None:
            self._shoot()
        outcome = super().step(action)
        self._shoot()
        return outcome

    def _shoot(self) -> None:
        from imageio_ffmpeg import get_ffmpeg_exe

        # A PyBullet built without NumPy support gives int64 pixels.
        frame = np.asarray(self.render(), np.uint8)
        if self.ffmpeg is None:
            (height, width, _), rate = frame.shape, self.metadata.get("render_fps") or 30
            given = f"-y -v error -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {rate} -i -"
            self.ffmpeg = Popen([get_ffmpeg_exe(), *given.split(), *self.output], stdin=PIPE)
        self.ffmpeg.stdin.write(frame.tobytes())

    def close(self) -> None:
        super().close()
        ffmpeg, self.ffmpeg = self.ffmpeg, None  # Gymnasium closes again after a failure
        if ffmpeg is not None:
            ffmpeg.communicate()
            if ffmpeg.returncode:
                raise OSError(f"ffmpeg ended with status {ffmpeg.returncode}")


def _rendering_env(source: EnvSource) -> gym.Env:
    """One copy that has rendered a frame. No other is open meanwhile."""
    cause = "it has no render mode 'rgb_array'"
    with ExitStack() as unless_fit:
        try:
            with quiet(), warnings.catch_warnings(action="ignore"):
                env = _asked_to_render(source)
                unless_fit.callback(env.close)
                env.reset(seed=0)
                if "rgb_array" in env.metadata.get("render_modes", ()):
                    if np.ndim(env.render()) == 3:
                        unless_fit.pop_all()
                        return env
                    cause = "its render() gives no picture; let it take render_mode='rgb_array'"
        except Exception as error:
            needs = "; MuJoCo needs the system's EGL library, or OSMesa with MUJOCO_GL=osmesa"
            cause = repr(error) + needs * ("mujoco" in str(source.maker))
    raise InputError(f"{source.name} cannot be recorded: {cause}")


def _asked_to_render(source: EnvSource) -> gym.Env:
    try:
        return source.one(render_mode="rgb_array")
    except TypeError:  # it takes no render_mode, and may render all the same
        return source.one()


def record_video(
    agent: Agent,
    source: EnvSource,
    settings: Settings,
    path: Path,
    longest: int,
    cut_at: int | None,
) -> float:
    """Play one fresh episode into `path`, as evaluation would. Gives its return."""
    if (ending := path.suffix.lower()) not in FORMATS:
        raise InputError(f"--video {path} must end in {' or '.join(FORMATS)}")
    needs_extra("video", "imageio_ffmpeg")
    os.environ.update({name: os.environ.get(name, value) for name, value in _HEADLESS.items()})
    with Isolation(0):
        env = _rendering_env(source)
    with ExitStack() as exits:
        exits.callback(close_batch, batch := EnvList([env]))  # if the file cannot be begun
        draft = exits.enter_context(replacing(path))
        batch.envs[0] = camera = _Camera(env, draft, FORMATS[ending])
        exits.callback(close_batch, batch)  # which ends the video, before it takes its name
        evaluator = Evaluator(source, settings, 1, batch)
        evaluator.act_as(agent.observation_codec, agent.action_codec)
        if not evaluator.fixed_limit:  # finding where to cut may take several episodes
            camera.recording = False
            found = evaluator.score(agent.model, fresh=True, longest=longest, cut_at=cut_at)
            camera.recording, evaluator.fixed_limit = True, int(found.lengths[0])
        return float(evaluator.score(agent.model, fresh=True).returns[0])

"""One episode of a policy as a film. Needs no display."""

import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym

from rllib_ugtc.agent import Agent
from rllib_ugtc.envs.batches import EnvList
from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.envs.stepper import Stepper
from rllib_ugtc.errors import InputError, needs_extra
from rllib_ugtc.evaluation import Evaluator
from rllib_ugtc.runs.files import replacing

# ffmpeg's format and codec, by the file's ending.
FORMATS = {".mp4": ("mp4", "libx264"), ".webm": ("webm", "libvpx"), ".gif": ("gif", "gif")}


class _Camera(gym.Wrapper):
    """Streams each frame to ffmpeg, so that a long episode takes no more memory than a short."""

    def __init__(self, env: gym.Env, path: Path, ending: str) -> None:
        super().__init__(env)
        self.path, self.ending = path, ending
        self.film: Any = None

    def step(self, action: Any) -> Any:
        if self.film is None:
            self._start()
        outcome = super().step(action)
        self.film.send(self.render().copy(order="C"))  # type: ignore[union-attr, call-arg]
        return outcome

    def _start(self) -> None:
        from imageio_ffmpeg import write_frames

        first: Any = self.render()
        container, codec = FORMATS[self.ending]
        self.film = write_frames(
            self.path.absolute(),
            first.shape[1::-1],
            pix_fmt_out="rgb8" if codec == "gif" else "yuv420p",
            fps=self.metadata.get("render_fps") or 30,
            codec=codec,
            macro_block_size=2,
            ffmpeg_log_level="error",
            output_params=["-f", container],
        )
        self.film.send(None)
        self.film.send(first.copy(order="C"))

    def close(self) -> None:
        if self.film is not None:
            self.film.close()
        super().close()


def film(agent: Agent, source: EnvSource, path: Path) -> float:
    """Play one fresh episode with the most likely actions, into `path`. Gives its return."""
    if (ending := path.suffix.lower()) not in FORMATS:
        raise InputError(f"--video {path} must end in {' or '.join(FORMATS)}")
    needs_extra("video", "imageio_ffmpeg")
    if sys.platform == "linux":  # MuJoCo's default wants a window
        os.environ.setdefault("MUJOCO_GL", "egl")
    with closing(source.one()) as plain:
        if "rgb_array" not in plain.metadata.get("render_modes", ()):
            raise InputError(f"{source.name} cannot be filmed: it has no render mode 'rgb_array'")

    with replacing(path) as draft:

        def stepper(count: int) -> Stepper:
            camera = _Camera(source.one(render_mode="rgb_array"), draft, ending)
            return Stepper(source, count, envs=EnvList([camera]))

        with closing(Evaluator(source, agent.settings, 1, stepper)) as judge:
            return float(judge.score(agent.model, fresh=True).returns[0])

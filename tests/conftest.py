"""Settings that hold for every test."""

import os

import torch
from hypothesis import settings

# Only the package starts Ray, and only for itself: an instance that Ray started on its own would
# contact cloud metadata addresses, and the developer's cluster is none of the tests' business.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
os.environ.pop("RAY_ADDRESS", None)

torch.set_num_threads(1)

settings.register_profile("repeatable", derandomize=True, database=None, deadline=None)
settings.load_profile("repeatable")

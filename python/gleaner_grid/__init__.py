"""Run Python functions and jobs on the idle nodes of batch clusters."""

from ._bridge import GleanerError
from ._checkpoints import checkpointing
from ._client import Client, Job
from ._executor import Executor

__all__ = ["Client", "Executor", "GleanerError", "Job", "checkpointing"]

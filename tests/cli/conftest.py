from support.batch_runs import batch, folder  # noqa: F401
from support.commands import foveal, scripted  # noqa: F401

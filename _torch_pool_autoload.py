"""The `torch.backends` entry point, which PyTorch calls at the end of `import torch`.

It lies outside the package and imports nothing unless TORCH_POOL is set, so that merely having
torch_pool installed costs a job nothing.
"""

import os


def autoload() -> None:
    if os.environ.get("TORCH_POOL"):
        from torch_pool._pytorch.enable import enable_from_environment

        enable_from_environment()

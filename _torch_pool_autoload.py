"""The `torch.backends` entry point, which PyTorch calls at the end of `import torch`.

It lies outside the package and imports nothing unless TORCH_POOL is set, so that merely having
torch_pool installed costs a job nothing.
"""

import os


class CannotEnable(BaseException):
    """It is no `Exception`, which PyTorch would bury under its advice to turn autoloading off."""


def autoload() -> None:
    if not os.environ.get("TORCH_POOL"):
        return
    try:
        from torch_pool._pytorch.enable import enable_from_environment

        enable_from_environment()
    except (ValueError, RuntimeError) as error:
        raise CannotEnable(str(error)) from None

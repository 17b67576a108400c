import sys

from torch_pool._cli import main

sys.exit(main())

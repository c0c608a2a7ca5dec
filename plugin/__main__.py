"""`python -m plugin` is `gpu-dra`."""

import sys

from plugin.cli.main import gpu_dra

sys.exit(gpu_dra())

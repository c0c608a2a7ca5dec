"""Starts `plugin.host.mps_supervisor`. MPS pods of every release run it by this name."""

import sys
from pathlib import Path

from plugin.host.mps import MpsFolder
from plugin.host.mps_supervisor import main

if __name__ == "__main__":
    sys.exit(main(MpsFolder(Path(sys.argv[1]))))

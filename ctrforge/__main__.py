"""`python -m ctrforge`, which is the `ctrforge` command."""

import sys

from ctrforge.cli import main

sys.exit(main())

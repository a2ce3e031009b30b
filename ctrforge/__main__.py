import sys

from ctrforge.cli import main

sys.exit(main())

import sys

from foretree.cli import main

sys.exit(main())

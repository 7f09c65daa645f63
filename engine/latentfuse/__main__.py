import sys

from latentfuse.cli import main

sys.exit(main())

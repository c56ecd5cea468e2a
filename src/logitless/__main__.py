import sys

from logitless.cli import main

sys.exit(main())

import sys

from topk.cli.main import main

sys.exit(main())

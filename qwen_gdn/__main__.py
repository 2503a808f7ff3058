"""`python -m qwen_gdn` is the `qwen-gdn` command."""

import sys

from qwen_gdn.cli import main

sys.exit(main())

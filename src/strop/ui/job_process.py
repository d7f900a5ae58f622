"""A job's process: runs a command, and notes its exit code for whoever watches.

Usage: python -m strop.ui.job_process FILE COMMAND...
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    code = 1
    try:
        from strop.cli import main

        code = main(sys.argv[2:])
    finally:
        sys.stdout.flush()
        Path(sys.argv[1]).write_text(str(code))
    sys.exit(code)

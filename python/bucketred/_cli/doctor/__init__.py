"""`bucketred doctor`. It runs before the package has loaded its extension, or imported torch.

Only `self_test`, in a process of its own, may import the rest of the package.
"""

import os
import re
import sys


def run_if_asked() -> None:
    """Both forms of the command import the package first, which is what may be broken."""
    if sys.argv[1:2] != ["doctor"] or len(sys.orig_argv) <= len(sys.argv):
        return
    program = os.path.basename(sys.orig_argv[-len(sys.argv)])
    if re.fullmatch(r"(-[a-zA-Z]*m)?bucketred", program):
        from bucketred._cli.doctor import command

        command.main(sys.argv[2:])

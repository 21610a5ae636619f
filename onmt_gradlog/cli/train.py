"""`onmt-train-gradlog` and `eole-train-gradlog`"""

import sys

from ..errors import exit_on_error
from . import hide_opennmt_deprecations


def main() -> None:
    hide_opennmt_deprecations()
    with exit_on_error("onmt-train-gradlog"):
        from ..opennmt.commands import train

        train()


def main_for_eole() -> None:
    with exit_on_error("eole-train-gradlog"):
        from ..eole.launch import train

        train(sys.argv[1:])

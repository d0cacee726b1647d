"""The entry point. It takes over Ctrl-C before the command line's libraries are imported."""

import gc

from siftlake.cli.interrupts import control_process_exit


def main() -> None:
    with control_process_exit():
        gc.disable()  # until the command is imported: imports create many objects, and almost no garbage
        from siftlake.cli import app

        app.main()


if __name__ == "__main__":
    main()

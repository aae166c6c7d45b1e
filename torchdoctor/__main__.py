"""The `torchdoctor` command."""

import sys

_NEED_A_WORKER = {"check", "memplan", "init", "env", "run"}


def main() -> None:
    # Importing torch is most of the wait, so the worker starts on it before the command line is even parsed.
    if _NEED_A_WORKER.intersection(sys.argv[1:2]) and {"-h", "--help"}.isdisjoint(sys.argv):
        from torchdoctor.supervisor import launcher

        launcher.start_early()
    from torchdoctor.cli import app

    app(prog_name="torchdoctor")


if __name__ == "__main__":
    main()

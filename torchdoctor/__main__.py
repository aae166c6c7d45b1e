"""The `torchdoctor` command."""

import gc
import sys

_NEED_A_WORKER = {"check", "memplan", "init", "env", "run"}


def main() -> None:
    # Importing torch is most of the wait, so the worker starts on it before the command line is even parsed.
    if _NEED_A_WORKER.intersection(sys.argv[1:2]) and {"-h", "--help"}.isdisjoint(sys.argv):
        from torchdoctor.supervisor import launcher

        launcher.start_early()
    gc.disable()  # what the imports make is never garbage, and searching it costs a tenth of a quick command
    from torchdoctor.cli import application

    app = application(*sys.argv[1:2])
    gc.freeze()
    gc.enable()
    app(prog_name="torchdoctor")


if __name__ == "__main__":
    main()

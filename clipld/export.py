"""Entry point of `python -m clipld.export`."""

from clipld.cli.main import run_command

if __name__ == "__main__":
    raise SystemExit(run_command("export"))

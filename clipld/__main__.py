"""Entry point of `python -m clipld`."""

from clipld.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())

"""Create .venv using only the standard library, then run a task in it.

demo   fine-tune OpenAI's ViT-B/32 on handwritten digits
test   run the tests
lint   run ruff, mypy and import-linter

Remaining arguments are passed to the trainer (demo) or to pytest (test).
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV_BIN = ROOT / ".venv" / ("Scripts" if os.name == "nt" else "bin")

# Task name -> (required package extra, commands).
TASKS = {
    "demo": ("demo", [["python", "scripts/digits.py"]]),
    "test": ("dev", [["python", "-m", "pytest"]]),
    "lint": ("dev", [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]]),
}


def run_program(program: str, *arguments: str) -> None:
    if exit_code := subprocess.call([str(VENV_BIN / program), *arguments], cwd=ROOT):
        sys.exit(exit_code)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(f"usage: python3 scripts/run.py {'|'.join(TASKS)}\n\n{__doc__}")
    extra, commands = TASKS[sys.argv[1]]
    if not any(VENV_BIN.glob("pip*")):
        venv.create(VENV_BIN.parent, with_pip=True)
    print("Installing into .venv. The first installation takes a few minutes.", flush=True)
    run_program("python", "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]")
    for command in commands:
        run_program(*command, *sys.argv[2:])


if __name__ == "__main__":
    main()

"""A stand-in engine that builds in an instant. One file plays three parts:

- pip's build backend, in the release;
- `toy_engine.py wheel LABEL`, the release's build command;
- `toy_engine.py install|problem|wheels`, which runs the installer in a scratch environment.

Each step appends its name to $TOY/events, and waits there while $TOY/hold-<step> exists.
"""

import hashlib
import os
import sys
import time
import zipfile
from pathlib import Path

TOY = Path(os.environ["TOY"])
METADATA = "Metadata-Version: 2.1\nName: toy\nVersion: {}\n"


def step(name):
    with (TOY / "events").open("a") as events:
        print(name, file=events)
    while (TOY / f"hold-{name}").exists():
        time.sleep(0.02)


def prepare_metadata_for_build_wheel(metadata_directory, config_settings=None):
    step("metadata")
    folder = Path(metadata_directory, "toy-1.0.dist-info")
    folder.mkdir()
    (folder / "METADATA").write_text(METADATA.format("1.0"))
    return folder.name


def write_wheel(label):
    step("build")
    if "TOY_BUILD_ERROR" in os.environ:
        raise AssertionError("The engine's own variables reached its build.")
    if (TOY / "break-build").exists():
        sys.exit("toy.cc:1: error: no such thing\n" + "more output\n" * 20)
    info = f"toy-1.0+{label}.dist-info"
    files = {
        "toy.py": Path("toy.py").read_text(),
        f"{info}/METADATA": METADATA.format(f"1.0+{label}"),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    Path("dist").mkdir()
    with zipfile.ZipFile(f"dist/toy-1.0+{label}-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)


def run_installer(action):
    from neurst_like.backends.builds.installer import install_recipe, recipe_problem, write_wheels
    from neurst_like.backends.builds.recipe import Edit, Recipe
    from neurst_like.errors import TrainingError

    release = (TOY / "index/toy-1.0.tar.gz").read_bytes()
    recipe = Recipe(
        engine="toy",
        version="1.0",
        sha256=os.environ.get("PIN") or hashlib.sha256(release).hexdigest(),
        distribution="toy",
        edits=(Edit("toy.py", "41", os.environ.get("ANSWER", "42"), "Off by one."),),
        commands=(("{python}", "toy_engine.py", "wheel", "{label}"),),
        tools=(),
    )

    def check():
        step("check")
        # A real check starts a job, and a job starts only if there is no problem.
        assert recipe_problem(recipe) is None
        if (TOY / "break-check").exists():
            raise TrainingError("The sum was wrong.")

    try:
        if action == "problem":
            print(recipe_problem(recipe))
        elif action == "wheels":
            write_wheels(recipe, TOY / "wheels", print)
        else:
            install_recipe(recipe, check, lambda line: print(line, flush=True))
    except TrainingError as error:
        print(error)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    if sys.argv[1] == "wheel":
        write_wheel(sys.argv[2])
    else:
        run_installer(sys.argv[1])

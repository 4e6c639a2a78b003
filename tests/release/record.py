"""Records what a release promises, for the tests beside this file to hold later code to.

Run it once, in a checkout of the release: python -m tests.release.record FOLDER
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from epd.settings import DEFAULT_MODEL
from tests.release import models, questions, surface
from tests.support import families
from tests.support.client import eventually
from tests.support.stack import Fleet, Served


def write_json(path, content, indent=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=indent) + "\n")


def record_models(out, scratch):
    built = {}
    for name, make in families.MAKERS.items():
        (source := scratch / "made" / name).mkdir(parents=True)
        description = models.describe(make(source))
        write_json(out / "models" / f"{name}.json", description, indent=None)
        built[name] = models.build(description, scratch / name)
    return built


def record_answers(out, built):
    def ask(name, model, bodies, **flags):
        with Fleet(model).with_workers("epd" if "picture" in bodies else "pd", **flags) as fleet:
            write_json(out / "answers" / f"{name}.json", questions.answers(fleet, bodies))

    for name, model in built.items():
        ask(name, model, questions.of_family(name))
    ask("int8", built["idefics3"], questions.of_family("idefics3"), quantization="int8")
    ask("sampling", built["idefics3"], questions.of_sampling())
    with Served(DEFAULT_MODEL, "--device", "cpu") as stack:
        answers = questions.answers(stack, questions.of_default_model())
        write_json(out / "answers" / "default-model.json", answers)


def record_cache_folder(out, model):
    folder = out / "cache"
    with Fleet(model).with_workers("epd", cache_dir=folder) as fleet:
        units = fleet.ask(questions.CACHED).encoded
        eventually(lambda: len(list(folder.rglob("*.safetensors"))) == units)


def record_batches(out, model, scratch):
    """Each file is as an interrupt leaves it: two results, and half of a third."""
    questions.write_batch_inputs(scratch)
    (out / "batch").mkdir()
    with Fleet(model).with_workers("epd") as fleet:
        for arguments in (questions.FOLDER_BATCH, questions.FILE_BATCH):
            command = [sys.executable, "-m", "epd_cli", "batch", *arguments, "--url", fleet.url]
            subprocess.run(command, cwd=scratch, check=True)
    for path in scratch.glob("*.results.jsonl"):
        first, second, third, _ = path.read_text().splitlines(keepends=True)
        (out / "batch" / path.name).write_text(first + second + third[:200])


def record_surface(out, model):
    with Fleet(model).with_workers("") as fleet:
        lists = {
            "commands": surface.commands(),
            "python": surface.python_names(),
            "served": surface.served(fleet),
        }
        for name, lines in lists.items():
            (out / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(set(lines))))
    image = ["--exclude-source-info", "--output", out / "protos.json"]
    subprocess.run(["buf", "build", "protos", *image], check=True)


def main(out):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CONFIG_HOME"] = folder
        built = record_models(out, Path(folder))
        record_answers(out, built)
        record_cache_folder(out, built["idefics3"])
        record_batches(out, built["idefics3"], Path(folder))
        record_surface(out, built["idefics3"])


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())

"""Replays the Dockerfile without a container engine: its own COPY and RUN lines, in an empty folder.

The base image is stood in for by this Python, and /opt/venv by a folder under .cache. Like a layer, that
folder is reused until the Dockerfile or the dependencies change.
"""

import hashlib
import json
import os
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests.cluster.control_plane import CACHE, ROOT, run


@dataclass
class Image:
    venv: Path
    environment: dict[str, str] = field(default_factory=dict)
    entrypoint: list[str] = field(default_factory=list)
    user: str = "root"


def build(workdir):
    recipe = b"".join(
        (ROOT / name).read_bytes() for name in ("Dockerfile", "pyproject.toml", "requirements.lock")
    )
    venv = CACHE / "image" / hashlib.sha256(recipe).hexdigest()[:12]
    if not venv.exists():
        shutil.rmtree(venv.parent, ignore_errors=True)
    image = Image(venv)
    context = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line.startswith("!")}
    steps = (ROOT / "Dockerfile").read_text().replace("\\\n", "").replace("/opt/venv", str(venv))
    for instruction, _, rest in (line.partition(" ") for line in steps.splitlines()):
        match instruction:
            case "FROM":
                image.environment = {"PATH": "/usr/bin:/bin"}
            case "ENV":
                pairs = rest.replace("$PATH", image.environment["PATH"]).split()
                image.environment |= dict(pair.split("=") for pair in pairs)
            case "COPY" if not rest.startswith("--from"):
                *sources, target = rest.split()
                for source in sources:
                    assert source in context, f".dockerignore leaves out {source}"
                    if (ROOT / source).is_dir():
                        shutil.copytree(ROOT / source, workdir / target, ignore=lambda *_: ["__pycache__"])
                    else:
                        shutil.copy(ROOT / source, workdir / target)
            case "RUN":
                path = os.pathsep.join([str(Path(sys.executable).parent), image.environment["PATH"]])
                run("sh", "-c", rest, cwd=workdir, env=os.environ | image.environment | {"PATH": path})
            case "ENTRYPOINT":
                image.entrypoint = json.loads(rest)
            case "USER":
                image.user = rest
    return image
